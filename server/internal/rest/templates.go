package rest

import (
	"net/http"

	"github.com/gorilla/mux"

	"aenv/server/api"
	"aenv/server/internal/build"
	"aenv/server/internal/template"
)

// maxUnpaged is how many templates the old listing gives, whose clients ask only once.
const maxUnpaged = 1000

// TemplateService is what the routes under /templates work on.
type TemplateService struct {
	Templates *template.Catalog
	Builds    *build.Service
}

func (s *Service) addTemplateRoutes(router *mux.Router) {
	s.add(router, []endpoint{
		// These three come first, since they also fit routes with an {id}.
		{"GET", "/templates/aliases/{id}", s.templateExists},
		{"POST", "/templates/tags", s.assignTags},
		{"DELETE", "/templates/tags", s.removeTags},

		{"GET", "/templates", s.listTemplatesV1},
		{"GET", "/v2/templates", s.listTemplates},
		{"GET", "/templates/{id}", s.getTemplateV1},
		{"GET", "/v2/templates/{id}", s.getTemplate},
		{"PATCH", "/templates/{id}", s.updateTemplate},
		{"PATCH", "/v2/templates/{id}", s.updateTemplate},
		{"DELETE", "/templates/{id}", s.deleteTemplate},
		{"GET", "/templates/{id}/tags", s.listTags},

		{"POST", "/v3/templates", s.createBuild},
		{"GET", "/templates/{id}/files/{hash}", s.findUpload},
		{"POST", "/v2/templates/{id}/builds/{buildID}", s.startBuild},
		{"GET", "/templates/{id}/builds", s.listBuilds},
		{"GET", "/templates/{id}/builds/{buildID}/status", s.buildStatus},
		{"GET", "/templates/{id}/builds/{buildID}/logs", s.buildLogs},
	})
	router.HandleFunc("/templates/{id}/files/{hash}", s.upload).Methods("PUT")
}

func found(body any) reply { return reply{status: http.StatusOK, body: body} }

// templateName returns the route's template, without any tag.
func templateName(r *http.Request) string {
	name, _ := template.Split(pathID(r))
	return name
}

func (s *Service) templateExists(r *http.Request) (reply, error) {
	alias, err := s.Builds.Alias(r.Context(), pathID(r))
	return found(alias), err
}

func (s *Service) listTemplates(r *http.Request) (reply, error) {
	limit, err := ParseLimit(r.URL.Query())
	if err != nil {
		return reply{}, err
	}
	page, next, err := s.Builds.List(r.Context(), r.URL.Query().Get("nextToken"), limit)
	return reply{status: http.StatusOK, body: page, nextToken: next}, err
}

func (s *Service) listTemplatesV1(r *http.Request) (reply, error) {
	all, next := []api.Template{}, r.URL.Query().Get("nextToken")
	for {
		page, token, err := s.Builds.List(r.Context(), next, maxUnpaged-len(all))
		if all, next = append(all, page...), token; err != nil || next == "" || len(all) == maxUnpaged {
			return reply{status: http.StatusOK, body: all, nextToken: next}, err
		}
	}
}

func (s *Service) getTemplate(r *http.Request) (reply, error) {
	t, err := s.Builds.Describe(r.Context(), templateName(r))
	t.Builds = nil
	return found(t), err
}

func (s *Service) getTemplateV1(r *http.Request) (reply, error) {
	t, err := s.Builds.Describe(r.Context(), templateName(r))
	if err != nil {
		return reply{}, err
	}
	var next string
	t.Builds, next, err = pageOfBuilds(t.Builds, r.URL.Query())
	return reply{status: http.StatusOK, body: t, nextToken: next}, err
}

func (s *Service) updateTemplate(r *http.Request) (reply, error) {
	body, err := decode[api.TemplateUpdate](r)
	if err != nil {
		return reply{}, err
	} else if body.Public == nil {
		return reply{}, invalid("public is required: nothing else of a template can be changed")
	}
	name := templateName(r)
	return found(api.TemplateNames{Names: []string{name}}), s.Templates.SetPublic(r.Context(), name, *body.Public)
}

func (s *Service) deleteTemplate(r *http.Request) (reply, error) {
	return noContent, s.Builds.Delete(r.Context(), pathID(r))
}

func (s *Service) listTags(r *http.Request) (reply, error) {
	tags, err := s.Builds.Tags(r.Context(), templateName(r))
	return found(tags), err
}

func (s *Service) assignTags(r *http.Request) (reply, error) {
	body, err := decode[api.NewTags](r)
	if err != nil {
		return reply{}, err
	} else if body.Target == "" {
		return reply{}, invalid("target is required")
	}
	id, err := s.Templates.AssignTags(r.Context(), body.Target, body.Tags)
	return reply{status: http.StatusCreated, body: api.AssignedTags{BuildID: id, Tags: body.Tags}}, err
}

func (s *Service) removeTags(r *http.Request) (reply, error) {
	body, err := decode[api.RemoveTags](r)
	if err != nil {
		return reply{}, err
	} else if _, tag := template.Split(body.Name); body.Name == "" || tag != "" {
		return reply{}, invalid("name must be a template's, without a tag")
	}
	return noContent, s.Templates.RemoveTags(r.Context(), body.Name, body.Tags)
}

package rest

import (
	"net/http"

	"github.com/gorilla/mux"

	"aenv/server/api"
	"aenv/server/internal/template"
)

// TemplateService is what the routes under /templates work on.
type TemplateService struct {
	Templates *template.Catalog
}

func (s *Service) addTemplateRoutes(router *mux.Router) {
	s.add(router, []endpoint{
		{"GET", "/templates/aliases/{id}", s.templateExists},
		{"DELETE", "/templates/{id}", s.deleteTemplate},
	})
}

func (s *Service) templateExists(r *http.Request) (reply, error) {
	ref, err := s.Templates.Find(r.Context(), pathID(r))
	return reply{status: http.StatusOK, body: api.TemplateAlias{TemplateID: ref.Name}}, err
}

func (s *Service) deleteTemplate(r *http.Request) (reply, error) {
	return noContent, s.Templates.Delete(r.Context(), pathID(r))
}

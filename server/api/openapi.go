package api

import _ "embed" // for openapi.yaml

//go:embed openapi.yaml
var openAPI string

// OpenAPI returns the description of the API, as YAML.
func OpenAPI() string { return openAPI }

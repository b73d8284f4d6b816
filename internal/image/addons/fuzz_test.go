package addons

import (
	"encoding/json"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// Each object of a manifest without faults can be sent to the API server.
func FuzzManifest(f *testing.F) {
	f.Add("apiVersion: v1\nkind: ConfigMap\nmetadata: &m {name: a}\ndata: {<<: *m, on: \"yes\"}\n---\n# end\n")
	f.Add(`{"apiVersion":"v1","kind":"List","items":[{"apiVersion":"v1","kind":"Pod","metadata":{"name":"a"}}]}`)
	f.Fuzz(func(t *testing.T, text string) {
		p := &parser{strict: true, yaml: yamldoc.Reader{Limits: yamldoc.Standard}}
		for _, o := range p.parse("a.yaml", []byte(text)) {
			if p.err() == nil && (!json.Valid(o.Body) || o.Kind == "" || o.Name == "") {
				t.Errorf("%+v has the body %s", o.Ref, o.Body)
			}
		}
	})
}

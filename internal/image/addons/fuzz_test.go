package addons

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"testing"

	"github.com/prole-image/prole-image/internal/lib/hint"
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

// A chart is taken, or refused with a next step.
func FuzzChart(f *testing.F) {
	f.Add("name: a\nversion: 1.0.0\ndependencies: [{name: b}]\n", "a/charts/b/Chart.yaml", "name: b\n")
	f.Add("{name: a, version: 1, type: library}", "./a/values.yaml", "a: &a [1]\nb: *a\n")
	packer, _ := gzip.NewWriterLevel(nil, gzip.NoCompression)
	f.Fuzz(func(t *testing.T, chart, name, content string) {
		var archive bytes.Buffer
		packer.Reset(&archive)
		files := tar.NewWriter(packer)
		for _, file := range [][2]string{{"a/Chart.yaml", chart}, {name, content}} {
			_ = files.WriteHeader(&tar.Header{Name: file[0], Size: int64(len(file[1]))})
			_, _ = files.Write([]byte(file[1]))
		}
		_, _ = files.Close(), packer.Close()
		if err := checkArchive(archive.Bytes()); err != nil && hint.Next(err) == "" {
			t.Errorf("no next step follows %v", err)
		}
	})
}

package manifest

import (
	"bytes"
	"testing"
)

// A manifest that is read can be written, and is then read as the same.
func FuzzParse(f *testing.F) {
	f.Add([]byte("version: 1\nboard: rpi4\nrole: auto\nk3s: {version: v1, at-boot: true, server: {disable: [a]}}\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		rewrite := func(data []byte) ([]byte, error) {
			m, err := Parse(data)
			if err != nil {
				return nil, err
			}
			return m.Marshal()
		}
		if once, err := rewrite(data); err == nil {
			if twice, err := rewrite(once); err != nil || !bytes.Equal(once, twice) {
				t.Errorf("%q becomes %q: %v", once, twice, err)
			}
		}
	})
}

package operator

import (
	"path/filepath"
	"testing"

	"github.com/prole-image/prole-image/internal/project"
	"github.com/prole-image/prole-image/internal/project/lock"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/k3srelease"
)

func TestAnUpgradeMovesThePinOnlyForwards(t *testing.T) {
	const older, running, newer = "v1.34.2+k3s1", "v1.35.1+k3s1", "v1.36.0+k3s1"
	for _, tc := range []struct{ asked, pinned, want string }{
		{"stable", "", running}, {"stable", older, running}, {"stable", newer, newer},
		{older, "", running}, {older, older, running}, {newer, "", newer},
		{"v1.34", older, running}, {"v1.35", "", running}, {"v1.36-testing", "", "v1.36-testing"},
	} {
		l, err := lock.Load(filepath.Join(t.TempDir(), lock.FileName))
		if err == nil && tc.pinned != "" {
			l.K3s = lock.Release{Asked: tc.asked, Version: tc.pinned, Assets: map[string]string{"k3s": tc.pinned}}
			err = l.Save()
		}
		if err != nil {
			t.Fatal(err)
		}
		o := Operator{Lock: l, Project: &project.Project{Config: &config.Config{K3s: config.K3s{Version: tc.asked}}}}
		if _, err := o.PinK3s(k3srelease.Version{Major: 1, Minor: 35, Patch: 1, Revision: 1}); err != nil {
			t.Fatal(err)
		}
		if l, err = lock.Load(l.Path()); err != nil || l.K3s.For(tc.asked) != tc.want || l.K3s.Assets["k3s"] == older {
			t.Errorf("%+v leaves %+v (%v)", tc, l, err)
		}
	}
}

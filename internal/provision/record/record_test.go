package record

import (
	"io/fs"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// built returns a tree after a recorded build, ready for the next one.
func built(t *testing.T) *draft.Draft {
	t.Helper()
	d, r := draft.New(fstest.MapFS{
		"etc/conf": {Data: []byte("vendor"), Mode: 0o640},
		"etc/gone": {Data: []byte("banner"), Mode: 0o644},
		"etc/link": {Data: []byte("conf"), Mode: fs.ModeSymlink},
	}), New()
	err := r.Apply(d,
		plan.Write("/etc/conf", []byte("first"), ""),
		plan.Write("/etc/conf", []byte("second"), ""),
		plan.Remove("/etc/gone", ""),
		plan.Symlink("/etc/link", "/dev/null", ""),
		plan.Mkdir("/etc", 0o755, ""),
		plan.WriteSecret("/var/new/secret", []byte("hunter2"), ""),
		plan.Write("/opt/large", make([]byte, maxKept+1), ""))
	if err == nil {
		err = r.Save(d)
	}
	if err != nil {
		t.Fatal(err)
	}
	return draft.New(d)
}

func undo(t *testing.T, d *draft.Draft) []string {
	t.Helper()
	r, err := Read(d)
	if err != nil {
		t.Fatal(err)
	}
	edited, err := r.Undo(d)
	if err != nil {
		t.Fatal(err)
	}
	return edited
}

func TestUndoRestoresTheBase(t *testing.T) {
	d := built(t)
	if edited := undo(t, d); edited != nil {
		t.Errorf("edited = %q", edited)
	}
	for name, want := range map[string]string{"etc/conf": "vendor", "etc/gone": "banner", "etc/link": "vendor"} {
		if got, err := d.ReadFile(name); string(got) != want {
			t.Errorf("%s holds %q, %v", name, got, err)
		}
	}
	if info, _ := d.Stat("etc/conf"); info.Mode() != 0o640 {
		t.Errorf("mode is %v", info.Mode())
	}
	for _, p := range []string{"/var", "/opt", Path} {
		if draft.Exists(d, p) {
			t.Errorf("%s is left", p)
		}
	}
}

func TestUndoKeepsLaterWork(t *testing.T) {
	d := built(t)
	if err := d.Apply(plan.Write("/etc/conf", []byte("by hand"), ""),
		plan.Write("/var/new/theirs", nil, "")); err != nil {
		t.Fatal(err)
	}
	if edited := undo(t, d); !slices.Equal(edited, []string{"/etc/conf"}) {
		t.Errorf("edited = %q", edited)
	}
	if got, _ := d.ReadFile("etc/conf"); string(got) != "by hand" {
		t.Errorf("the edit became %q", got)
	}
	if !draft.Exists(d, "/var/new/theirs") || draft.Exists(d, "/var/new/secret") {
		t.Error("want their file kept and ours removed")
	}
}

func TestUnreadableRecordIsRefused(t *testing.T) {
	for _, content := range []string{"{", `{"version": 2}`} {
		if _, err := Read(fstest.MapFS{draft.Name(Path): {Data: []byte(content)}}); hint.Next(err) == "" {
			t.Errorf("%s: %v", content, err)
		}
	}
}

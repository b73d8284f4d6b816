package backup

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

func TestASeriesDeletesOnlyItsOwnOldest(t *testing.T) {
	s := Series{Dir: t.TempDir(), ClusterID: strings.Repeat("a", 64)}
	write := func(name string) {
		if err := os.WriteFile(filepath.Join(s.Dir, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	want := []string{
		"homelab.age", "prole-bbbbbbbbbbbb-000001-20200101T000000Z.age",
		".prole-bbbbbbbbbbbb-000002-20200101T000000Z.age.tmp1", "prole-aaaaaaaaaaaa-000001-20200101T000000Z.age.mine",
	}
	for _, name := range append(want, ".prole-aaaaaaaaaaaa-000001-20200101T000000Z.age.tmp1") {
		write(name)
	}
	// The clock is wrong both ways.
	for i, year := range []int{2090, 2091, 2027, 1970} {
		path, err := s.Next(time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC))
		write(filepath.Base(path))
		if err != nil || s.Prune(2) != nil {
			t.Fatal(err)
		}
		if i >= 2 {
			want = append(want, filepath.Base(path))
		}
	}
	var got []string
	entries, _ := os.ReadDir(s.Dir)
	for _, e := range entries {
		got = append(got, e.Name())
	}
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

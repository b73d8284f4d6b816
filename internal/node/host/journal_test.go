//go:build linux

package host

import (
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/shared/protocol"
)

func TestJournalArguments(t *testing.T) {
	var last string
	j := journal{t.TempDir(), func(_ context.Context, w io.Writer, _ string, args ...string) error {
		last = strings.Join(args[3:], " ")
		_, err := fmt.Fprintln(w, "2000.000001 kernel: the first of the last")
		return err
	}}
	err := j.read(t.Context(), protocol.LogQuery{Boot: new(-1)}, io.Discard)
	if err == nil || !strings.Contains(err.Error(), "in memory") {
		t.Errorf("with no journal on a disk: %v", err)
	}
	for _, err := range []error{
		os.Mkdir(j.dir+"/id", 0o755), os.WriteFile(j.dir+"/id/system.journal", nil, 0o644),
		os.WriteFile(j.dir+"/boots", []byte("a-1\nb-2\n"), 0o644),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	const kernel = "_TRANSPORT=kernel "
	for want, q := range map[string]protocol.LogQuery{
		kernel + "--boot=a1 --output=short-iso --lines=5": {Kernel: true, Boot: new(-1), Lines: 5},
		kernel + "--boot=-2 --output=short-iso --lines=5": {Kernel: true, Boot: new(-2), Lines: 5},
		"--unit=--rotate --unit=k3s* --boot=0 --output=short-iso --lines=all": {
			Units: []string{"--rotate", "k3s*"}, Boot: new(0), Lines: protocol.AllLines,
		},
		kernel + "--output=short-iso --lines=5": {Kernel: true, Lines: 5, Since: time.Unix(1000, 0)},
		kernel + "--output=short-iso --lines=all --since=@3000.000000": {
			Kernel: true, Lines: 5, Since: time.Unix(3000, 0),
		},
	} {
		if err := j.read(t.Context(), q, io.Discard); err != nil || last != want {
			t.Errorf("ran %q (%v), want %q", last, err, want)
		}
	}
}

func TestFollowingGoesOnWhenTheDataDiskComes(t *testing.T) {
	var runs []string
	dir := t.TempDir() + "/journal"
	j := journal{dir, func(ctx context.Context, _ io.Writer, _ string, args ...string) error {
		if runs = append(runs, strings.Join(args, " ")); len(runs) > 1 {
			return nil
		}
		err := os.Mkdir(dir, 0o755)
		<-ctx.Done()
		return err
	}}
	err := j.read(t.Context(), protocol.LogQuery{Follow: true, Lines: 1}, io.Discard)
	if err != nil || len(runs) != 2 || !strings.Contains(runs[1], "--lines=all --since=@") {
		t.Errorf("ran %q: %v", runs, err)
	}
}

package k3s

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prole-image/prole-image/internal/lab/labtest"
)

// Each transaction rewrites every row, and checkpoints of every kind come between them.
func TestALiveCopyOfSQLiteIsWhole(t *testing.T) {
	sqlite, i := labtest.Tool(t, "sqlite3"), newInstall(t)
	db := i.path(serverDir, "db/state.db")
	query := func(file, sql string) string {
		out, err := exec.Command(sqlite, file, sql).CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v: %s", sql, err, out)
		}
		return strings.Join(strings.Fields(string(out)), " ")
	}
	put(t, i, serverDir+"/db/state.db", "", 0)
	query(db, `pragma journal_mode=wal; create table t(n, filler);
		with recursive r(i) as (select 1 union all select i+1 from r where i < 300)
		insert into t select 0, randomblob(3000) from r`)
	if err := i.SQLite().CopyLive(t.Context(), t.TempDir()); !errors.Is(err, ErrNotShared) {
		t.Fatalf("with no user of the database: %v", err)
	}

	var complaints strings.Builder
	writer := exec.Command(sqlite, "-bail", db)
	writer.Stderr = &complaints
	commands, err := writer.StdinPipe()
	if err := errors.Join(err, writer.Start()); err != nil {
		t.Fatal(err)
	}
	go func() {
		_, err := fmt.Fprintln(commands, "pragma busy_timeout=30000; pragma synchronous=off;")
		for n := 0; err == nil; n++ {
			_, err = fmt.Fprintf(commands, "update t set n=n+1, filler=randomblob(3000); pragma wal_checkpoint(%s);\n",
				[]string{"passive", "full", "restart", "truncate"}[n%4])
		}
	}()
	defer func() {
		_ = writer.Process.Kill()
		if _ = writer.Wait(); complaints.Len() > 0 {
			t.Errorf("the writer was disturbed: %s", &complaints)
		}
	}()
	dir := filepath.Join(t.TempDir(), "copy")
	for seen, deadline := map[string]bool{}, time.Now().Add(2*time.Minute); len(seen) < 15; {
		time.Sleep(20 * time.Millisecond) // for a checkpoint
		err := errors.Join(os.RemoveAll(dir), i.SQLite().CopyLive(t.Context(), dir))
		if time.Now().After(deadline) || err != nil && !errors.Is(err, ErrNotShared) {
			t.Fatalf("after %d copies: %v", len(seen), err)
		} else if err != nil {
			continue // the writer has yet to start
		}
		got := query(dir+"/state.db", "pragma integrity_check; select count(*), count(distinct n), max(n) from t")
		if !strings.HasPrefix(got, "ok 300|1|") {
			t.Fatalf("a copy has %s", got)
		}
		seen[got] = true
	}
}

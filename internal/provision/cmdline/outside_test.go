package cmdline_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
)

func TestStockFilesComeBackWhole(t *testing.T) {
	const flags = "cgroup_memory=1 cgroup_enable=memory"
	files, _ := filepath.Glob(labtest.Shared(t, "testdata/stock-files/*/cmdline.txt"))
	if len(files) == 0 {
		t.Fatal("no samples")
	}
	for _, file := range files {
		stock, _ := os.ReadFile(file)
		added, err := cmdline.Add(stock, []string{flags})
		if err != nil || !bytes.Contains(added, []byte(" "+flags)) {
			t.Fatalf("%s: %q, %v", file, added, err)
		}
		back, _, _ := cmdline.Replace(added, strings.Fields(flags), nil)
		if !bytes.Equal(bytes.TrimSpace(back), bytes.TrimSpace(stock)) {
			t.Errorf("%s came back as %q", file, back)
		}
	}
}

func TestGRUBDefaultsInAShell(t *testing.T) {
	lines, err := cmdline.GRUBDefaults([]string{"cgroup_enable=memory", "a=$(id);`id`", "console=tty0"})
	if err != nil {
		t.Fatal(err)
	}
	out, err := exec.Command(labtest.Tool(t, "sh"), "-ec",
		"GRUB_CMDLINE_LINUX=ro GRUB_CMDLINE_LINUX_DEFAULT=console=ttyS0\n"+
			lines+`echo "$GRUB_CMDLINE_LINUX | $GRUB_CMDLINE_LINUX_DEFAULT"`).CombinedOutput()
	if want := "ro cgroup_enable=memory 'a=$(id);`id`' console=tty0 | console=ttyS0 console=tty0\n"; err != nil ||
		string(out) != want {
		t.Errorf("got %q, %v", out, err)
	}
}

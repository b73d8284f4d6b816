//go:build linux

package livefs

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prole-image/prole-image/internal/lab/labtest"
	"github.com/prole-image/prole-image/internal/provision"
	"github.com/prole-image/prole-image/internal/provision/record"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

func TestShowGivesNoSecretAway(t *testing.T) {
	root := t.TempDir()
	secrets := func(word config.Secret) []byte {
		text, err := (&manifest.Manifest{
			WiFi: config.WiFiList{{SSID: "attic", Password: word}}, External: &config.External{Token: "hunter2-kept"},
			Registries: config.Registries{
				Mirrors: map[string]config.Mirror{"a": {Endpoint: []string{"https://me:" + string(word) + "@b"}}},
				Configs: map[string]config.RegistryConfig{"b": {Auth: &config.RegistryAuth{
					Username: "me", Password: word, Auth: word, IdentityToken: word,
				}}},
			},
			K3s: manifest.K3s{K3sSettings: config.K3sSettings{Server: config.K3sKeys{
				"etcd-s3-secret-key": config.Scalar(string(word)),
				"etcd-s3-access-key": config.Scalar(string(word)), "vpn-auth": config.Scalar(string(word)),
				"kube-apiserver-arg": config.List("oidc-client-secret="+string(word), "v="+string(word[len(word)-3:])),
			}}},
		}).Marshal()
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	for _, c := range []plan.Change{plan.WriteSecret(paths.Manifest, secrets("hunter2-old"), ""),
		plan.WriteSecret("/was-private", []byte("hunter2"), ""),
		plan.Write("/was-users", []byte("hunter2"), "")} {
		if err := Write(root, c); err != nil {
			t.Fatal(err)
		}
	}
	shown := fmt.Sprint(Show(root, []plan.Change{
		plan.WriteSecret(paths.Manifest, secrets("hunter2-new"), ""), plan.Write("/was-private", []byte("open"), ""),
		plan.WriteSecret("/private", []byte("hunter2"), ""),
		plan.Write("/users", []byte("hunter2"), provision.WhyFiles),
		{Op: plan.OpWrite, Path: "/etc/shadow", Data: []byte("hunter2"), Mode: 0o640},
		plan.Write("/public", []byte("for all\n"), ""), plan.Write("/was-users", []byte("stock"), record.WhyRestored),
	}))
	if strings.Contains(shown, "hunter2") || strings.Contains(shown, "external.token") {
		t.Errorf("it shows: %s", shown)
	}
	for _, want := range []string{
		"- wifi.password: (secret ", "+ wifi.password: (secret ", "+ k3s.server.kube-apiserver-arg: v=new",
		"+ for all", "/private add",
	} {
		if !strings.Contains(shown, want) {
			t.Errorf("it lacks %q: %s", want, shown)
		}
	}
}

func TestCopyTreeNoticesABadCopy(t *testing.T) {
	from := t.TempDir()
	for _, c := range []plan.Change{
		plan.WriteSecret("/a/file", []byte("data"), ""), plan.Symlink("/link", "a/file", ""),
	} {
		if err := Write(from, c); err != nil {
			t.Fatal(err)
		}
	}
	for _, damage := range []string{"true", "echo date >a/file", "rm link", "chmod 644 a/file", "ln -sfn a link"} {
		to := filepath.Join(t.TempDir(), "copy")
		err := CopyTree(t.Context(), func(ctx context.Context, name string, args ...string) ([]byte, error) {
			if name == "sync" {
				name, args = "sh", []string{"-c", "cd " + to + " && " + damage}
			}
			return exec.CommandContext(ctx, name, args...).Output()
		}, from, to)
		if (err == nil) != (damage == "true") {
			t.Errorf("after %q: %v", damage, err)
		}
	}
}

func TestCopyTreeRefusesASubvolume(t *testing.T) {
	labtest.Root(t)
	labtest.Tool(t, "mkfs.btrfs")
	run := func(ctx context.Context, name string, args ...string) ([]byte, error) {
		return exec.CommandContext(ctx, name, args...).CombinedOutput()
	}
	sh := func(script string) {
		t.Helper()
		if out, err := run(context.WithoutCancel(t.Context()), "sh", "-ec", script); err != nil {
			t.Fatalf("%s: %v\n%s", script, err, out)
		}
	}
	disk, from := filepath.Join(t.TempDir(), "disk"), t.TempDir()
	sh("truncate -s 200M " + disk + "; mkfs.btrfs -q " + disk)
	if out, err := run(t.Context(), "mount", "-o", "loop", disk, from); err != nil {
		t.Skipf("this kernel does not mount btrfs: %s", out)
	}
	t.Cleanup(func() { sh("umount --recursive " + from) })
	sh("cd " + from + "; mkdir mounted; mount -t tmpfs none mounted")
	if err := CopyTree(t.Context(), run, from, t.TempDir()); err != nil {
		t.Errorf("with a mount point: %v", err)
	}
	sh("cd " + from + "; btrfs subvolume create volumes; touch volumes/file")
	if err := CopyTree(t.Context(), run, from, t.TempDir()); err == nil || !strings.Contains(err.Error(), "subvolume") {
		t.Errorf("with a subvolume: %v", err)
	}
}

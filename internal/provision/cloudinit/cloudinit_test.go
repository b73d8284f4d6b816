package cloudinit

import (
	"testing"
	"testing/fstest"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/config"
)

type parsedSettings struct {
	DatasourceList   []string `yaml:"datasource_list"`
	PreserveHostname bool     `yaml:"preserve_hostname"`
	Users            []string
	Network          struct{ Config string }
	Datasource       map[string]map[string]*string
}

func planned(t *testing.T, base fstest.MapFS, o Options) (*draft.Draft, parsedSettings) {
	t.Helper()
	base["etc/cloud/cloud.cfg"] = &fstest.MapFile{}
	o.User, o.BootDir = config.User{Name: "no"}, "/boot"
	d := draft.New(base)
	changes, _ := Plan(d, o)
	if err := d.Apply(changes...); err != nil {
		t.Fatal(err)
	}
	var s parsedSettings
	data, _ := d.ReadFile(draft.Name(dropIn))
	if err := yaml.Unmarshal(data, &s); err != nil {
		t.Fatal(err)
	}
	return d, s
}

func TestBaseWithNoSeedGetsOne(t *testing.T) {
	d, s := planned(t, fstest.MapFS{}, Options{OwnNetwork: true})
	if !draft.Exists(d, seedDir+"/meta-data") || !draft.Exists(d, seedDir+"/user-data") {
		t.Error("the seed is incomplete")
	}
	if s.DatasourceList[0] != "NoCloud" || !s.PreserveHostname || s.Users == nil || len(s.Users) > 0 ||
		s.Network.Config != "disabled" {
		t.Errorf("settings are %+v", s)
	}
}

func TestUserDataGoesWholeOntoRootAndWins(t *testing.T) {
	const content = "#!/bin/sh\r\necho $secret\n"
	base := fstest.MapFS{"boot/user-data": {}, "boot/meta-data": {}, draft.Name(disabled): {}}
	if _, s := planned(t, base, Options{}); s.Datasource != nil || s.Network.Config != "" {
		t.Errorf("without user-data the base's own seed and network must stay in use: %+v", s)
	}
	d, s := planned(t, base, Options{UserData: "mine", Content: []byte(content)})
	if len(s.Datasource["NoCloud"]) != 2 || draft.Exists(d, disabled) {
		t.Errorf("the base's seed still wins, or cloud-init is off: %+v", s)
	}
	name := draft.Name(seedDir + "/user-data")
	info, _ := d.Stat(name)
	if got, _ := d.ReadFile(name); string(got) != content || info.Mode() != 0o600 {
		t.Errorf("user-data is %q, mode %v", got, info.Mode())
	}
}

func TestUserDataWithoutCloudInitWarns(t *testing.T) {
	if changes, warnings := Plan(fstest.MapFS{}, Options{UserData: "mine"}); changes != nil || len(warnings) != 1 {
		t.Errorf("got %v and %q", changes, warnings)
	}
}

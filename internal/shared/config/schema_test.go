package config

import (
	"encoding/json"
	"flag"
	"os"
	"reflect"
	"regexp"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/text"
)

var update = flag.Bool("update", false, "rewrite docs/"+SchemaFile)

func readDoc(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile("../../../docs/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return text.Plain(data)
}

func TestPublishedSchemaIsCurrent(t *testing.T) {
	if *update {
		if err := os.WriteFile("../../../docs/"+SchemaFile, Schema(), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if readDoc(t, SchemaFile) != string(Schema()) {
		t.Error("docs/" + SchemaFile + " is stale: run go test ./internal/shared/config -update")
	}
}

func TestSchemaAgreesWithLoader(t *testing.T) {
	var s jsonschema.Schema
	if err := json.Unmarshal(Schema(), &s); err != nil {
		t.Fatal(err)
	}
	resolved, err := s.Resolve(nil)
	if err != nil {
		t.Fatal(err)
	}
	validate := func(text string) error {
		var doc any
		if err := yaml.Unmarshal([]byte(text), &doc); err != nil {
			t.Fatal(err)
		}
		return resolved.Validate(doc)
	}
	t.Setenv("PASSWORD", "12345678")
	for _, text := range []string{
		node("labels: {node-role.kubernetes.io/worker: true}"),
		example, string(Template(Starter{})),
		"wifi: {ssid: 42, country: NO, hidden: yes, password: {env: PASSWORD}}\nuser:\ndrain: {timeout: 1m30s}",
		"packages: nfs-common\npeers: [pi1.local, '[2001:db8::1]:99']\nfiles: {path: /a, content: x, mode: 0600}",
		"k3s: {new-keys: shiny, agent: {shiny: 1, kubelet-arg+: a=b, node-label: node.kubernetes.io/a=b}}",
		"addons: {manifests: [., {source: ., namespace: a}]}\nstorage: {paths: [/srv/a, /srv/a/b, /etc/rancher/c]}",
		"config-txt: [dtparam=pciex1, 'dtoverlay=gpio-fan,temp=60000', '[pi5]', " +
			"hdmi_mode:1=4, include my.txt, '# why']",
		"kernel-args: systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all cgroup_disable=rdma " +
			"ip=dhcp systemd.volatile=no",
		"storage: {mounts: [{path: /a, device: 'nas:/x', type: nfs}]}\nregistries: {mirrors: {'*': }}",
	} {
		mustParse(t, text)
		if err := validate(text); err != nil {
			t.Errorf("the schema refuses\n%s\n%v", text, err)
		}
	}
	for _, c := range faultCases {
		if c.shape && validate(c.text) == nil {
			t.Errorf("the schema accepts %s", c.text)
		}
	}
}

func TestEveryKeyIsDocumented(t *testing.T) {
	page := readDoc(t, "configuration.md")
	var walk func(reflect.Type)
	walk = func(typ reflect.Type) {
		switch typ.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Map:
			walk(typ.Elem())
		case reflect.Struct:
			for _, f := range fields(typ) {
				if !regexp.MustCompile("[`.]" + f.name + "[`.]").MatchString(page) {
					t.Errorf("docs/configuration.md lacks %s of %s", f.name, typ)
				}
				walk(f.Type)
			}
		}
	}
	walk(reflect.TypeFor[Config]())
}

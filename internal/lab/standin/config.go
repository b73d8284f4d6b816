//go:build linux

package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"
)

// A config is the flags of one role, after the environment, the files and the
// command line have had their say, in that order.
type config struct{ flags *flag.FlagSet }

func (c config) text(name string) string { return c.flags.Lookup(name).Value.String() }
func (c config) on(name string) bool     { return c.text(name) == "true" }

// list returns a list flag's items, split at commas.
func (c config) list(name string) []string {
	return strings.FieldsFunc(c.text(name), func(r rune) bool { return r == ',' })
}

// extraArgs returns a flag such as kubelet-arg as arguments for that program.
func (c config) extraArgs(name string) []string {
	var args []string
	for _, item := range c.flags.Lookup(name).Value.(*listFlag).items {
		args = append(args, "--"+strings.TrimLeft(item, "-"))
	}
	return args
}

func newFlags(isServer bool) (*flag.FlagSet, error) {
	set := flag.NewFlagSet("k3s", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	commonFlags.define(set)
	if isServer {
		serverFlags.define(set)
	} else {
		agentFlags.define(set)
	}
	for name, variable := range flagVariables {
		if value := os.Getenv(variable); value != "" && set.Lookup(name) != nil {
			if err := set.Set(name, value); err != nil {
				return nil, fmt.Errorf("%s: %w", variable, err)
			}
		}
	}
	return set, nil
}

func loadConfig(h host, isServer bool, args []string) (config, error) {
	// The first pass only finds the file.
	early, err := newFlags(isServer)
	if err != nil {
		return config{}, err
	}
	if err := early.Parse(args); err != nil {
		return config{}, err
	}
	file := config{early}.text("config")
	if file != "" && !exists(h.path(file)) {
		return config{}, fmt.Errorf("stat %s: no such file or directory", file)
	}
	values, err := readConfigFiles(h.path(cmp.Or(file, "/etc/rancher/k3s/config.yaml")))
	if err != nil {
		return config{}, err
	}
	set, err := newFlags(isServer)
	if err != nil {
		return config{}, err
	}
	var all []string
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if isServer && set.Lookup(key) == nil {
			logf("warning", "Unknown flag --%s found in config.yaml, skipping", key)
			continue
		}
		for _, value := range values[key] {
			all = append(all, "--"+key+"="+value)
		}
	}
	if err := set.Parse(append(all, args...)); err != nil {
		return config{}, err
	}
	for _, name := range notImitated {
		if f := set.Lookup(name); f != nil && f.Value.String() != f.DefValue {
			return config{}, fmt.Errorf("the stand-in does not imitate --%s", name)
		}
	}
	return config{set}, nil
}

// readConfigFiles merges the main file and its drop-ins.
func readConfigFiles(main string) (map[string][]string, error) {
	files := []string{main}
	dropIns, err := os.ReadDir(main + ".d")
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range dropIns {
		if ext := strings.ToLower(filepath.Ext(entry.Name())); !entry.IsDir() && (ext == ".yaml" || ext == ".yml") {
			files = append(files, filepath.Join(main+".d", entry.Name()))
		}
	}
	values := map[string][]string{}
	for _, file := range files {
		data, err := os.ReadFile(file)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err == nil {
			err = mergeConfig(values, data)
		}
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", file, err)
		}
	}
	return values, nil
}

func mergeConfig(values map[string][]string, data []byte) error {
	var doc yaml.Node
	if err := yaml.Unmarshal(data, &doc); err != nil {
		return err
	}
	if len(doc.Content) == 0 || doc.Content[0].Tag == "!!null" {
		return nil
	}
	if doc.Content[0].Kind != yaml.MappingNode {
		return errors.New("the document is not a mapping")
	}
	for pair := range slices.Chunk(doc.Content[0].Content, 2) {
		key, appends := strings.CutSuffix(pair[0].Value, "+")
		if !appends {
			values[key] = nil
		}
		items := pair[1:]
		if pair[1].Kind == yaml.SequenceNode {
			items = pair[1].Content
		}
		for _, item := range items {
			text, err := flagText(item)
			if err != nil {
				return err
			}
			values[key] = append(values[key], text)
		}
	}
	return nil
}

// flagText prints a value after YAML 1.1 has typed it, so that an unquoted 0644
// arrives as 420 and an unquoted no as false.
func flagText(item *yaml.Node) (string, error) {
	var truth bool
	if item.Style == 0 && item.Tag == "!!str" && item.Decode(&truth) == nil {
		return fmt.Sprint(truth), nil
	}
	var value any
	if err := item.Decode(&value); err != nil || value == nil {
		return "", err
	}
	return fmt.Sprint(value), nil
}

// checkRegistries parses registries.yaml, which nothing here pulls through.
func checkRegistries(path string) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var registries struct {
		Mirrors map[string]struct {
			Endpoint []string
			Rewrite  map[string]string
		}
		Configs map[string]struct {
			Auth struct{ Username, Password, Auth string }
			TLS  struct {
				CAFile   string `yaml:"ca_file"`
				CertFile string `yaml:"cert_file"`
				KeyFile  string `yaml:"key_file"`
				Insecure bool   `yaml:"insecure_skip_verify"`
			}
		}
	}
	if err == nil {
		err = yaml.Unmarshal(data, &registries)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", path, err)
	}
	return nil
}

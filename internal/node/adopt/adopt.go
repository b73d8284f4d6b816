//go:build linux

// Package adopt reads how k3s's installer script, or Ansible, has set k3s up on a machine.
package adopt

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/coreos/go-systemd/v22/unit"
	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/node/k3s"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Found is zero for a machine that runs no k3s.
type Found struct {
	manifest.InPlace
	Tokens k3s.Tokens
	// Unit is set if k3s runs under another name than ours would, and Retire then takes that unit away.
	Unit   string
	Retire []plan.Change
}

const (
	unitDir    = "/etc/systemd/system"
	wantsDir   = unitDir + "/multi-user.target.wants"
	configFile = "/etc/rancher/k3s/config.yaml"
)

// environment maps the variables that matter here to their flags.
// The others stay in the unit's file of variables, which our unit reads too.
var environment = map[string]string{
	"K3S_URL": "server", "K3S_TOKEN": "token", "K3S_TOKEN_FILE": "token-file", "K3S_DATA_DIR": "data-dir",
	"K3S_CONFIG_FILE": "config", "K3S_DATASTORE_ENDPOINT": "datastore-endpoint",
	"K3S_KUBECONFIG_OUTPUT": "write-kubeconfig",
}

// unsupported are the keys with which k3s is not what a node can look after.
var unsupported = []string{
	"config", "datastore-endpoint", "disable-agent", "disable-apiserver", "disable-etcd", "rootless", "docker",
	"https-listen-port", "write-kubeconfig", "vpn-auth", "vpn-auth-file", "cluster-reset",
}

// harmless are values of those that change nothing.
var harmless = []string{"false", "6443", configFile, "/etc/rancher/k3s/k3s.yaml"}

// taken are the keys that the node sets itself, to what it finds.
var taken = []string{
	"server", "token", "token-file", "agent-token", "agent-token-file",
	"data-dir", "node-name", "with-node-id", "cluster-init",
}

// Find changes nothing.
func Find(k k3s.Install) (f Found, err error) {
	name, err := enabledUnit(k.Root)
	if name == "" {
		return f, err
	}
	f, err = read(k, name)
	if err != nil {
		return f, hint.With(fmt.Errorf("the k3s of %s cannot be adopted: %w", name, err),
			"nothing was changed; fix that, or uninstall k3s and run this again")
	}
	return f, nil
}

// enabledUnit finds the one unit of k3s, and refuses one that is installed and switched off.
func enabledUnit(root string) (string, error) {
	installed, _ := filepath.Glob(filepath.Join(root, unitDir, "k3s*.service")) // the pattern is valid
	enabled := slices.DeleteFunc(slices.Clone(installed), func(file string) bool {
		_, err := os.Lstat(filepath.Join(root, wantsDir, filepath.Base(file)))
		return err != nil
	})
	switch {
	case len(enabled) == 1:
		return filepath.Base(enabled[0]), nil
	case len(installed) == 0:
		return "", nil
	}
	err := fmt.Errorf("%s has %d units of k3s, and %d are enabled", unitDir, len(installed), len(enabled))
	return "", hint.With(err, "enable the one that is to be adopted, or uninstall k3s")
}

func read(k k3s.Install, name string) (f Found, err error) {
	u, err := readUnit(k.Root, name)
	if err != nil {
		return f, err
	}
	main, err := readKeys(filepath.Join(k.Root, configFile))
	if err != nil {
		return f, err
	}
	all, dropIns := k3s.Merge(u.env, main), []string(nil)
	for _, pattern := range []string{"*.yaml", "*.yml"} {
		files, _ := filepath.Glob(filepath.Join(k.Root, configFile+".d", pattern)) // the pattern is valid
		dropIns = append(dropIns, files...)
	}
	for _, file := range slices.Sorted(slices.Values(dropIns)) {
		keys, err := readKeys(file)
		if err != nil {
			return f, err
		}
		// The arguments go into config.yaml, and a drop-in overrules that.
		for key := range keys {
			if _, clash := u.args[key]; clash || u.args[key+"+"].List {
				return f, fmt.Errorf("both its command line and %s set %s", filepath.Base(file), key)
			}
		}
		all = k3s.Merge(all, keys)
	}
	all = k3s.Merge(all, u.args)
	text := func(key string) string { return strings.Join(all[key].Items, ",") }
	for _, key := range unsupported {
		if value := text(key); value != "" && !slices.Contains(harmless, value) {
			return f, fmt.Errorf("it is run with %s", key)
		}
	}

	k.DataDir = filepath.Clean(cmp.Or(text("data-dir"), k3s.DefaultDataDir))
	a := &manifest.Adopted{Role: u.role, DataDir: k.DataDir, URL: text("server"), Keys: k3s.Merge(main, u.args)}
	maps.DeleteFunc(a.Keys, func(key string, _ config.K3sValue) bool { return slices.Contains(taken, key) })
	f.Adopted, f.Tokens.Token = a, text("token")
	f.Name, err = k.Kubelet().NodeName()
	if err != nil {
		return f, fmt.Errorf("it has never joined a cluster: %w", err)
	}
	if u.role == config.RoleServer {
		a.Shared, f.Tokens = k3s.Shared(all), k.DataTokens()
		f.Tokens.Agent = cmp.Or(f.Tokens.Agent, f.Tokens.Token)
	} else if file := text("token-file"); file != "" {
		data, _ := os.ReadFile(filepath.Join(k.Root, file)) // reported below
		f.Tokens.Token = strings.TrimSpace(string(data))
	}
	switch {
	case f.Tokens.Token == "":
		return f, errors.New("its token cannot be found")
	case u.role == config.RoleServer && !k.HasDatastore():
		return f, fmt.Errorf("%s holds no datastore", a.DataDir)
	case u.role == config.RoleAgent && a.URL == "":
		return f, errors.New("it names no server")
	}
	if ours := k3s.Unit(u.role); name != ours {
		f.Unit = name
		f.Retire = []plan.Change{plan.Remove(wantsDir+"/"+name, ""), plan.Remove(unitDir+"/"+name, "")}
	}
	if ours := unitDir + "/" + k3s.Unit(u.role) + ".env"; u.variables != u.variablesIn[ours] {
		f.Retire = append(f.Retire, plan.WriteSecret(ours, []byte(u.variables), ""))
	}
	return f, nil
}

// readKeys gives none for a file that is not there.
func readKeys(file string) (keys config.K3sKeys, _ error) {
	data, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err == nil && yaml.Unmarshal(data, &keys) != nil {
		err = fmt.Errorf("%s is not YAML of k3s's keys", file) // the parser's message may quote a token
	}
	return keys, err
}

// command is how a unit runs k3s.
type command struct {
	role config.Role
	// args are from the command line, where a list's key ends in +. env is from the variables.
	args, env config.K3sKeys
	// variables are all that the unit sets, as lines, and variablesIn those of each file.
	variables   string
	variablesIn map[string]string
}

var shortFlags = map[string]string{
	"t": "token", "s": "server", "d": "data-dir", "i": "node-ip", "o": "write-kubeconfig", "c": "config", "l": "log",
}

func readUnit(root, name string) (c command, _ error) {
	c = command{env: config.K3sKeys{}, variablesIn: map[string]string{}}
	file := filepath.Join(root, unitDir, name)
	dropIns, _ := filepath.Glob(file + ".d/*.conf") // the pattern is valid
	specifiers := strings.NewReplacer("%n", name, "%N", strings.TrimSuffix(name, ".service"))
	var start string
	for i, file := range append([]string{file}, dropIns...) {
		data, err := os.ReadFile(file)
		if err != nil {
			return c, err
		}
		options, err := unit.DeserializeOptions(bytes.NewReader(data))
		if err != nil {
			return c, fmt.Errorf("read %s: %w", filepath.Base(file), err)
		}
		for _, o := range options {
			switch {
			case o.Name == "ExecStart" && i > 0:
				return c, fmt.Errorf("the drop-in %s replaces its command line", filepath.Base(file))
			case o.Name == "ExecStart":
				start = o.Value
			case o.Name == "Environment":
				for _, variable := range words(o.Value) {
					c.variables += variable + "\n"
				}
			case o.Name == "EnvironmentFile":
				path := specifiers.Replace(strings.TrimPrefix(o.Value, "-"))
				text, err := os.ReadFile(filepath.Join(root, path))
				if err != nil && !os.IsNotExist(err) { // as a rule it is optional
					return c, err
				}
				if len(text) > 0 {
					c.variablesIn[path] = strings.TrimSuffix(string(text), "\n") + "\n"
					c.variables += c.variablesIn[path]
				}
			}
		}
	}
	for line := range strings.Lines(c.variables) {
		if key, value, _ := strings.Cut(strings.TrimSpace(line), "="); environment[key] != "" {
			c.env[environment[key]] = config.Scalar(strings.Trim(value, `"'`))
		}
	}
	argv := words(start)
	switch {
	case len(argv) < 2 || argv[0] != paths.K3sBinary || argv[1] != "server" && argv[1] != "agent":
		return c, fmt.Errorf("it does not run %s as a server or an agent", paths.K3sBinary)
	case strings.Contains(start, "$"):
		return c, errors.New("its command line has a variable")
	}
	var err error
	c.role = config.Role(argv[1])
	c.args, err = flags(argv[2:])
	return c, err
}

// words splits a line as systemd does, as far as quotes and backslashes go.
func words(line string) (all []string) {
	var word []rune
	var quote rune
	begun, escaped := false, false
	for _, r := range strings.ReplaceAll(strings.TrimSuffix(strings.TrimSpace(line), "\\"), "\\\n", " ") + " " {
		switch {
		case escaped:
			word, escaped = append(word, r), false
		case r == '\\':
			begun, escaped = true, true
		case r == quote:
			quote = 0
		case quote == 0 && (r == '"' || r == '\''):
			begun, quote = true, r
		case quote != 0 || !unicode.IsSpace(r):
			begun, word = true, append(word, r)
		case begun:
			all, word, begun = append(all, strings.ReplaceAll(string(word), "%%", "%")), nil, false
		}
	}
	return all
}

// flags reads k3s's arguments. It takes no others, so a word that is no flag is the value of the one before.
func flags(args []string) (config.K3sKeys, error) {
	keys := config.K3sKeys{}
	for i := 0; i < len(args); i++ {
		if !strings.HasPrefix(args[i], "-") {
			return nil, fmt.Errorf("its argument %d is not a flag", i+1)
		}
		key, value, has := strings.Cut(strings.TrimLeft(args[i], "-"), "=")
		key = cmp.Or(shortFlags[key], key)
		if !has && i+1 < len(args) && !strings.HasPrefix(args[i+1], "-") {
			i++
			value = args[i]
		} else if !has {
			value = "true"
		}
		if config.IsListKey(key) {
			keys[key+"+"] = config.List(append(keys[key+"+"].Items, value)...)
		} else {
			keys[key] = config.Scalar(value)
		}
	}
	return keys, nil
}

//go:build linux

package adopt

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"unicode"

	"github.com/coreos/go-systemd/v22/unit"

	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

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

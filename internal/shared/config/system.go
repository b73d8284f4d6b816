package config

import (
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
)

// System is the settings of the operating system that may stand at the top, under a board and under a node.
type System struct {
	KernelArgs []string `yaml:"kernel-args,omitempty" commas:"values" doc:"Added to the kernel command line."`
	ConfigTxt  []string `yaml:"config-txt,omitempty" commas:"true" doc:"Added to a Raspberry Pi's config.txt."`
	Packages   []string `yaml:"packages,omitempty" is:"package" doc:"Further packages."`
	Files      []File   `yaml:"files,omitempty" doc:"Further files. Each replaces a wider one of the same path."`
	Host       Host     `yaml:"host,omitempty" doc:"Further settings of the operating system."`
}

// Boards is by the name of each.
type Boards map[string]System

func (s System) Empty() bool {
	return len(s.KernelArgs)+len(s.ConfigTxt)+len(s.Packages)+len(s.Files) == 0 && s.Host.Equal(Host{})
}

// The config has these keys as fields of its own, since their order is part of a revision's digest.
func (c *Config) system() System {
	return System{KernelArgs: c.KernelArgs, ConfigTxt: c.ConfigTxt, Packages: c.Packages, Files: c.Files, Host: c.Host}
}

func (c *Config) setSystem(s System) {
	c.KernelArgs, c.ConfigTxt, c.Packages, c.Files, c.Host = s.KernelArgs, s.ConfigTxt, s.Packages, s.Files, s.Host
}

// ForBoard returns the config with that board's settings at the top, and without those of other boards.
func (c Config) ForBoard(board string) *Config {
	c.setSystem(c.system().with(c.Boards[board]))
	c.Boards = nil
	return &c
}

// ForMachine returns a board's config with one entry's settings at the top, and without those of other entries.
func (c Config) ForMachine(entry Node) *Config {
	c.setSystem(c.system().with(entry.System))
	c.Nodes = slices.Clone(c.Nodes)
	for i := range c.Nodes {
		c.Nodes[i].System = System{}
	}
	return &c
}

// with lays narrower settings over s.
func (s System) with(narrow System) System {
	// A filter among the wider lines ends with them.
	isFilter := func(line string) bool { return strings.HasPrefix(line, "[") }
	if len(narrow.ConfigTxt) > 0 && slices.ContainsFunc(s.ConfigTxt, isFilter) {
		narrow.ConfigTxt = slices.Concat([]string{"[all]"}, narrow.ConfigTxt)
	}
	return System{
		KernelArgs: slices.Concat(s.KernelArgs, narrow.KernelArgs),
		ConfigTxt:  slices.Concat(s.ConfigTxt, narrow.ConfigTxt),
		Packages:   overlay(s.Packages, narrow.Packages, PackageName),
		Files:      overlay(s.Files, narrow.Files, File.path),
		Host:       s.Host.with(narrow.Host),
	}
}

// overlay adds narrow to wide. An item takes the place of one with the same key.
func overlay[T any](wide, narrow []T, key func(T) string) []T {
	all, at := slices.Clone(wide), map[string]int{}
	for i, item := range all {
		at[key(item)] = i
	}
	for _, item := range narrow {
		if i, ok := at[key(item)]; ok {
			all[i] = item
		} else {
			at[key(item)], all = len(all), append(all, item)
		}
	}
	return all
}

// PackageName leaves out the version of an item of packages.
func PackageName(item string) string {
	name, _, _ := strings.Cut(item, "=")
	return name
}

// AllFiles yields the files of the top level, the boards and the nodes, and whether each is a board's or a node's.
func (c *Config) AllFiles() iter.Seq2[*File, bool] {
	return func(yield func(*File, bool) bool) {
		each := func(files []File, narrow bool) bool {
			for i := range files {
				if !yield(&files[i], narrow) {
					return false
				}
			}
			return true
		}
		goOn := each(c.Files, false)
		for _, board := range slices.Sorted(maps.Keys(c.Boards)) {
			goOn = goOn && each(c.Boards[board].Files, true)
		}
		for _, n := range c.Nodes {
			goOn = goOn && each(n.Files, true)
		}
	}
}

func (l *loader) checkSystem(section string, s System) System {
	s.KernelArgs = l.kernelArgs(child(section, "kernel-args"), s.KernelArgs)
	l.checkConfigTxt(child(section, "config-txt"), s.ConfigTxt)
	l.checkFiles(child(section, "files"), s.Files)
	s.Files = append(s.Files, l.checkHost(child(section, "host"), &s.Host)...)
	return s
}

func (l *loader) checkBoards(c *Config) {
	for _, name := range slices.Sorted(maps.Keys(c.Boards)) {
		key := child("boards", name)
		c.Boards[name] = l.checkSystem(key, c.Boards[name])
		if board, err := boards.Lookup(name); err != nil || board.Name != name {
			l.fault(key, "is not a board", choose(name, boardNames()))
		} else if board.Boot != boards.BootPi && len(c.Boards[name].ConfigTxt) > 0 {
			l.fault(key+".config-txt", "is for a Raspberry Pi", "remove it, or use kernel-args")
		}
	}
}

func boardNames() (names []string) {
	for _, board := range boards.All() {
		names = append(names, board.Name)
	}
	return names
}

// Package bootloader plans the changes that put arguments on a base's kernel
// command line: in every file that the Pi's firmware or GRUB will read, and in
// the settings from which a kernel update writes those files again.
package bootloader

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

type Options struct {
	Board boards.Board
	// FATDir is the mount point of the FAT partition, or "".
	FATDir string
	// Arch is the userland's architecture.
	Arch string
	// Args are added after the board's own.
	Args []string
	// ConfigTxt are further lines for a Pi's config.txt.
	ConfigTxt []string
	// SmallPages asks for the kernel with 4 KiB pages, on a board that has a choice.
	SmallPages bool
}

type Result struct {
	Changes  []plan.Change
	Boot     manifest.Boot
	Warnings []string
}

// ledgerPath lists, for each file, the tokens that a build added and that the
// base did not have. The next build on that image takes out only those.
const ledgerPath = "/etc/prole/boot.json"

type ledger struct {
	Added map[string][]string `json:"added"`
}

// planner keeps the first error, so that its callers read as lists.
type planner struct {
	Options
	Result
	tree   *draft.Draft
	ledger ledger
	err    error
}

// Plan returns the changes, and warnings about what the kernel lacks for k3s.
// Files that are right already are left out.
func Plan(tree plan.Tree, o Options) (Result, error) {
	args, err := cmdline.Split(slices.Concat(o.Board.KernelArgs, o.Args))
	if err != nil {
		return Result{}, err
	}
	p := &planner{Options: o, tree: draft.New(tree), ledger: ledger{map[string][]string{}}}
	p.Boot = manifest.Boot{Dir: o.FATDir, KernelArgs: args}
	if err := p.checkFit(); err != nil {
		return Result{}, err
	}
	content, err := readIfThere(tree, ledgerPath)
	if err == nil && content != nil {
		err = json.Unmarshal(content, &p.ledger)
	}
	if err == nil && p.ledger.Added == nil {
		err = errors.New("it lists no files")
	}
	if err != nil {
		return Result{}, draft.Damaged(ledgerPath, err.Error())
	}
	if o.Board.Boot == boards.BootPi {
		p.pi()
	} else {
		p.grub()
	}
	content, _ = json.MarshalIndent(p.ledger, "", "  ") // it holds only strings
	p.write(ledgerPath, append(content, '\n'), "which kernel arguments are ours")
	p.Warnings = append(p.Warnings, checkKernel(tree)...)
	return p.Result, p.err
}

// checkFit refuses a base that the board cannot boot.
func (p *planner) checkFit() error {
	pi := p.FATDir != "" && exists(p.tree, path.Join(p.FATDir, "config.txt"))
	grub := len(grubConfigs(p.tree, p.FATDir)) > 0
	board := p.Board.Name
	switch onPi := p.Board.Boot == boards.BootPi; {
	case onPi && !pi && grub && p.Arch == "amd64":
		err := fmt.Errorf("the base is for a PC, with GRUB, and board %s needs the Raspberry Pi's firmware", board)
		return hint.With(err, "build with --board x86, or use a Raspberry Pi base")
	case onPi && !pi:
		return unsuited("board %s boots by a config.txt on a FAT partition, and the base has none", board)
	case !onPi && !grub && pi:
		err := fmt.Errorf("the base is for a Raspberry Pi, with %s/config.txt, and board %s needs GRUB",
			p.FATDir, board)
		return hint.With(err, "name the Pi with --board, or use a PC base")
	case !onPi && !grub:
		return unsuited("board %s boots by GRUB, and the base has no grub.cfg under /boot; "+
			"other boot loaders are not supported", board)
	case !p.Board.Runs(p.Arch):
		arches := strings.Join(p.Board.Arches, " or ")
		return unsuited("the base's programs are for %s, and board %s runs %s", p.Arch, board, arches)
	}
	return nil
}

func unsuited(format string, args ...any) error {
	return hint.With(fmt.Errorf(format, args...), "`prole-image boards` lists the bases that suit each board")
}

// replacer is cmdline.Replace or cmdline.ReplaceGRUB.
type replacer func(content []byte, old, args []string) (out []byte, added []string, err error)

// edit replaces the tokens of an earlier build with the wanted ones, and
// returns the file's new content. A missing file counts as empty.
func (p *planner) edit(file string, replace replacer, why string) ([]byte, error) {
	content, err := readIfThere(p.tree, file)
	var added []string
	if err == nil {
		content, added, err = replace(content, p.ledger.Added[file], p.Boot.KernelArgs)
	}
	if err != nil {
		return nil, fmt.Errorf("add kernel arguments to %s: %w", file, err)
	}
	delete(p.ledger.Added, file)
	if len(added) > 0 {
		p.ledger.Added[file] = added
	}
	p.write(file, content, why)
	return content, nil
}

// write plans a file's content, keeping its mode, unless it has that content. Boot files are root's.
func (p *planner) write(file string, content []byte, why string) {
	if old, err := p.tree.ReadFile(file[1:]); err == nil && bytes.Equal(old, content) {
		return
	}
	c := draft.Rewrite(p.tree, file, content, why)
	c.UID, c.GID = 0, 0
	p.add(c)
}

func (p *planner) add(c plan.Change) {
	p.Changes = append(p.Changes, c)
	p.check(p.tree.Apply(c))
}

func (p *planner) check(err error) { p.err = cmp.Or(p.err, err) }

func (p *planner) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

func exists(tree plan.Tree, file string) bool {
	_, err := tree.Stat(file[1:])
	return err == nil
}

// readIfThere returns nil for a file that does not exist.
func readIfThere(tree plan.Tree, file string) ([]byte, error) {
	content, err := tree.ReadFile(file[1:])
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return content, err
}

// readText is readIfThere for a file that someone may have saved with any editor.
func readText(tree plan.Tree, file string) (string, error) {
	content, readErr := readIfThere(tree, file)
	text, err := cmdline.Text(content)
	if err := cmp.Or(readErr, err); err != nil {
		return "", fmt.Errorf("read %s in the base: %w", file, err)
	}
	return text, nil
}

// CheckReplace refuses to have a file replaced that a plan edits, on this board or another: one config serves all.
func CheckReplace(tree plan.Tree, board boards.Board, fatDir, file string) error {
	const next = "take it out of files, and list %s"
	refusal := errors.New("it would replace a boot file that prole-image edits")
	cmdlines, err := cmdlineFiles(tree, board, fatDir)
	// FAT ignores case.
	is := func(other string) bool { return strings.EqualFold(file, other) }
	named := func(name string) bool {
		return strings.HasPrefix(strings.ToLower(file), "/boot/") && strings.EqualFold(path.Base(file), name)
	}
	switch {
	case named("config.txt"), file == debianCustom:
		return hint.With(refusal, next, "the lines that you need under config-txt")
	case named("cmdline.txt"), named("grub.cfg"), slices.ContainsFunc(cmdlines, is),
		slices.Contains([]string{debianExtra, grubDropIn, headlessDropIn, ledgerPath}, file):
		return hint.With(refusal, next, "the arguments that you need under kernel-args")
	}
	return err
}

// CommandLines returns the files from which the kernel may get its arguments: a Pi's, and GRUB's scripts.
func CommandLines(tree plan.Tree, board boards.Board, fatDir string) (cmdlines, scripts []string, err error) {
	cmdlines, err = cmdlineFiles(tree, board, fatDir)
	return cmdlines, grubConfigs(tree, fatDir), err
}

// cmdlineFiles returns the command lines that a Pi's firmware may read, on any model of the board and in a trial boot.
func cmdlineFiles(tree plan.Tree, board boards.Board, fatDir string) (files []string, err error) {
	if board.Boot != boards.BootPi || fatDir == "" {
		return nil, nil
	}
	config, err := readConfig(tree, fatDir, "config.txt")
	if err != nil {
		return nil, err
	}
	trial, err := readConfig(tree, fatDir, "tryboot.txt")
	if err != nil {
		return nil, err
	}
	for _, m := range machines(board) {
		found := config.cmdlines(m)
		if m.tryboot && len(trial.settings) > 0 {
			found = append(found, trial.cmdlines(m)...)
		}
		for _, file := range found {
			if !slices.ContainsFunc(files, func(have string) bool { return strings.EqualFold(have, file) }) {
				files = append(files, file)
			}
		}
	}
	return files, nil
}

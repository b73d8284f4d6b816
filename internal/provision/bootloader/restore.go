package bootloader

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/provision/cmdline"
	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// Restore plans what puts a node's arguments and settings back, after packages have
// rewritten its boot files. It fails if the machine is unlikely to boot from those.
func Restore(base plan.Tree, m *manifest.Manifest) (changes []plan.Change, _ error) {
	if len(m.Boot.CmdlineFiles)+len(m.Boot.GrubFiles) == 0 {
		return nil, nil // the boot loader is one that we have never edited
	}
	board, err := boards.Lookup(m.Board)
	if err != nil {
		return nil, err
	}
	tree := draft.New(base)
	if m.InPlace == nil && board.Boot == boards.BootGRUB && !exists(tree, headlessDropIn) {
		changes, err = Headless(tree, m.Boot.Dir)
		if err == nil {
			err = tree.Apply(changes...)
		}
		if err != nil {
			return nil, err
		}
	}
	board.KernelArgs = nil // the manifest's include them
	result, err := Plan(tree, Options{
		Board: board, FATDir: m.Boot.Dir, Arch: m.Arch, Args: m.Boot.KernelArgs,
		ConfigTxt: m.Boot.ConfigTxt, SmallPages: m.Boot.SmallPages,
	})
	if err == nil && board.Boot == boards.BootPi {
		err = checkPi(tree, board, m.Boot.Dir)
	}
	if err != nil {
		return nil, err
	}
	return append(changes, result.Changes...), nil
}

// checkPi looks at what the firmware will load.
func checkPi(tree plan.Tree, board boards.Board, fatDir string) error {
	config, err := readConfig(tree, fatDir, "config.txt")
	if err != nil {
		return err
	}
	kernel, line := config.loaded(machines(board)[0])
	if info, err := tree.Stat(draft.Name(kernel)); kernel == "" || err != nil || info.Size() == 0 {
		return fmt.Errorf("%s holds no kernel that the firmware would load", fatDir)
	}
	content, err := readIfThere(tree, line)
	if err != nil {
		return err
	}
	tokens, err := cmdline.Tokens(content)
	if err == nil && !slices.ContainsFunc(tokens, func(t string) bool { return strings.HasPrefix(t, "root=") }) {
		return fmt.Errorf("%s has no root=", line)
	}
	return err
}

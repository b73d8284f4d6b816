package bootloader

import (
	"errors"
	"path"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/boards"
	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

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

package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/shared/kernelarg"
)

// everyMachine is the fault of a value that is one machine's, where one image gives it to all.
const everyMachine = "would give every machine the same "

// kernelArgs returns one argument an item, however many the user put into each.
func (l *loader) kernelArgs(section string, given []string) []string {
	var args []string
	for i, text := range given {
		key := item(section, i)
		tokens, closed := kernelarg.Fields(text)
		if !closed {
			l.fault(key, quote(text)+" has a quote that is not closed", `write it like name="a b"`)
			continue
		}
		for _, arg := range tokens {
			if problem := kernelArgProblem(arg); problem != "" {
				l.fault(key, quote(arg)+" "+problem, "remove it")
			} else if what := kernelarg.Identity(arg); what != "" {
				l.fault(key, quote(arg)+" "+everyMachine+what,
					"remove it; a machine's name and address go under `nodes`")
			}
		}
		args = append(args, tokens...)
	}
	return args
}

func notPrintable(c rune) bool { return c < ' ' || c > '~' }

func kernelArgProblem(arg string) string {
	name, _, _ := strings.Cut(strings.Trim(arg, `"`), "=")
	switch {
	case strings.ContainsFunc(arg, notPrintable):
		return "has a character that is not printable ASCII"
	case strings.Contains(arg, "firstboot"), strings.Contains(" "+arg, " resize"):
		return "would set off Raspberry Pi OS's first-boot resize at every boot"
	case name == "init", name == "systemd.unit", strings.HasPrefix(name, "systemd.run"):
		return "would replace the base's own first boot"
	case slices.Contains([]string{"single", "rescue", "emergency", "S", "s", "1"}, arg):
		return "would stop every boot at a console, with no network"
	case name == "root":
		return "would override the root device, which the base sets and rewrites at first boot"
	case name == "", name[0] == '#':
		return "is not a kernel parameter"
	case arg == "--":
		return "would hide the arguments after it from the kernel"
	}
	return kernelarg.Harm(arg)
}

// maxConfigTxtLine is where a Pi's firmware stops reading a line.
const maxConfigTxtLine = 98

func (l *loader) checkConfigTxt(section string, lines []string) {
	const form = `^(#.*|\[[^\[\]]+\]|[A-Za-z_][A-Za-z0-9_:]*=.*|(include|initramfs) +\S.*)$`
	for i := range lines {
		key, line := item(section, i), strings.TrimSpace(lines[i])
		lines[i] = line
		switch name, value, _ := strings.Cut(strings.ToLower(line), "="); {
		case strings.ContainsFunc(line, notPrintable):
			l.fault(key, quote(line)+" is not one line of printable ASCII", "give each line as a list item of its own")
		case len(line) > maxConfigTxtLine:
			l.fault(key, fmt.Sprintf("has %d characters, and the firmware reads %d", len(line), maxConfigTxtLine),
				"move an overlay's last parameters to a dtparam= line after it")
		case !l.matches(form, line):
			l.fault(key, quote(line)+" is not a line of config.txt",
				`write it like dtparam=pciex1, or a filter like "[pi5]"`)
		case name == "cmdline", name == "os_prefix":
			l.fault(key, quote(line)+" would boot without the kernel arguments that k3s needs",
				"remove it, and use kernel-args")
		case name == "arm_64bit" && value == "0":
			l.fault(key, quote(line)+" asks for a 32-bit kernel, which cannot run the system", "remove it")
		case name == "force_mac_address":
			l.fault(key, quote(line)+" "+everyMachine+"MAC address", "remove it")
		}
	}
}

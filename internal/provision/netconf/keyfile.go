package netconf

import (
	"slices"
	"strings"
)

// keyFile is the lines of a GLib key file, edited in place so that comments stay.
type keyFile []string

// editKeyFile fixes the lines for which GLib would refuse the whole file, and
// with it our settings, and then lets change work on it.
func (p *planner) editKeyFile(path, firstGroup, why string, change func(f *keyFile)) {
	p.edit(path, why, func(lines []string) []string {
		var f keyFile
		grouped := false
		for i, line := range lines {
			text := trim(line)
			_, isGroup := groupName(line)
			key, _, isKey := strings.Cut(text, "=")
			switch {
			case text == "" || text[0] == '#':
			case isGroup:
				grouped = true
			case !isKey || key == "" || strings.ContainsAny(key, "[]"):
				p.warn("%s: line %d made the whole file unreadable, and is now a comment", path, i+1)
				line = "# " + line
			case !grouped:
				p.warn("%s: line %d stood above every group, which made the whole file unreadable; "+
					"it is now under [%s]", path, i+1, firstGroup)
				f, grouped = append(f, "["+firstGroup+"]"), true
			}
			f = append(f, line)
		}
		change(&f)
		return f
	})
}

// keyFileValue escapes text so that GLib reads it back unchanged.
func keyFileValue(text string) string {
	return strings.NewReplacer(`\`, `\\`, " ", `\s`, "\n", `\n`, "\r", `\r`, "\t", `\t`).Replace(text)
}

// trim takes off only what GLib counts as space.
func trim(s string) string { return strings.Trim(s, " \t\f") }

func groupName(line string) (string, bool) {
	name, opens := strings.CutPrefix(trim(line), "[")
	name, closes := strings.CutSuffix(name, "]")
	return name, opens && closes && name != "" && !strings.ContainsAny(name, "[]")
}

// find returns the line of the key's last setting, which is the one that
// counts, and the line at which a new setting would go. Each is -1 if there is none.
func (f *keyFile) find(group, key string) (setting, next int) {
	setting, next = -1, -1
	inside := false
	for i, line := range *f {
		if name, ok := groupName(line); ok {
			inside = name == group
			if inside {
				next = i + 1
			}
		} else if k, _, ok := strings.Cut(trim(line), "="); ok && inside && !strings.HasPrefix(k, "#") {
			next = i + 1
			if trim(k) == key {
				setting = i
			}
		}
	}
	return setting, next
}

// list returns the items of a comma-separated value.
func (f *keyFile) list(group, key string) []string {
	i, _ := f.find(group, key)
	if i < 0 {
		return nil
	}
	_, value, _ := strings.Cut((*f)[i], "=")
	return union(strings.Split(value, ","))
}

func (f *keyFile) set(group, key string, items ...string) {
	line := key + "=" + strings.Join(items, ",")
	switch setting, next := f.find(group, key); {
	case setting >= 0:
		(*f)[setting] = line
	case next >= 0:
		*f = slices.Insert(*f, next, line)
	default:
		*f = append(*f, "["+group+"]", line)
	}
}

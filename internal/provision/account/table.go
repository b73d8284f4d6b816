package account

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/prole-image/prole-image/internal/provision/draft"
	"github.com/prole-image/prole-image/internal/shared/plan"
)

// The fields that are used, by their position in a row.
const (
	fieldName     = 0
	fieldPassword = 1
	fieldID       = 2 // passwd and group
	fieldGID      = 3 // passwd
	fieldHome     = 5 // passwd
	fieldShell    = 6 // passwd
	fieldMembers  = 3 // group and gshadow
)

type table struct {
	path    string
	present bool
	// lines holds every line split at colons; a comment is one field.
	lines   [][]string
	changed bool
}

// readTable reads a file whose rows have at least the given number of fields.
// A file that is absent gives an empty table.
func readTable(tree plan.Tree, path string, fields int) (*table, error) {
	text, err := draft.ReadText(tree, path)
	if err != nil {
		return nil, err
	}
	_, err = tree.Stat(draft.Name(path))
	t := &table{path: path, present: err == nil}
	for i, line := range strings.Split(text, "\n") {
		line = strings.TrimSpace(line)
		switch {
		case line == "":
		case len(t.lines) == 0 && beginsWithMark(line): // written back first, it would change how all the file is read
			return nil, draft.Damaged(path, fmt.Sprintf("line %d has a byte order mark after white space", i+1))
		case strings.ContainsAny(line[:1], "#+-"): // comments and NIS entries
			t.lines = append(t.lines, []string{line})
		default:
			row := strings.Split(line, ":")
			if len(row) < fields {
				return nil, draft.Damaged(path, fmt.Sprintf("line %d has %d of its %d fields", i+1, len(row), fields))
			}
			t.lines = append(t.lines, row)
		}
	}
	return t, nil
}

func beginsWithMark(line string) bool {
	return slices.ContainsFunc([]string{"\ufeff", "\xff\xfe", "\xfe\xff"}, func(mark string) bool {
		return strings.HasPrefix(line, mark)
	})
}

// rows returns the entries, which may be edited in place through set.
func (t *table) rows() [][]string {
	return slices.DeleteFunc(slices.Clone(t.lines), func(row []string) bool { return len(row) == 1 })
}

func (t *table) find(name string) []string {
	for _, row := range t.rows() {
		if row[fieldName] == name && name != "" {
			return row
		}
	}
	return nil
}

func (t *table) set(row []string, field int, value string) {
	if row[field] != value {
		row[field], t.changed = value, true
	}
}

// put replaces the entry of the same name, or adds one.
func (t *table) put(row ...string) {
	t.changed = true
	if i := slices.IndexFunc(t.lines, func(old []string) bool { return old[fieldName] == row[fieldName] }); i >= 0 {
		t.lines[i] = row
	} else {
		t.lines = append(t.lines, row)
	}
}

// freeID returns the first ID from first towards last that no entry has.
func (t *table) freeID(first, last int) (int, error) {
	step := 1
	if last < first {
		step = -1
	}
	for id := first; id != last+step; id += step {
		if !slices.ContainsFunc(t.rows(), func(row []string) bool { return row[fieldID] == strconv.Itoa(id) }) {
			return id, nil
		}
	}
	return 0, fmt.Errorf("%s in the base has no free ID from %d to %d", t.path, first, last)
}

func (t *table) number(row []string, field int) (int, error) {
	id, err := strconv.ParseUint(row[field], 10, 31)
	if err != nil {
		return 0, draft.Damaged(t.path, fmt.Sprintf("%s has the ID %q, which is no number", row[fieldName], row[field]))
	}
	return int(id), nil
}

func (t *table) addMember(group, user string) {
	row := t.find(group)
	if row == nil {
		return
	}
	members := strings.FieldsFunc(row[fieldMembers], func(r rune) bool { return r == ',' })
	if !slices.Contains(members, user) {
		t.set(row, fieldMembers, strings.Join(append(members, user), ","))
	}
}

// database is the four account files.
type database struct {
	passwd, shadow, group, gshadow *table
}

func readDatabase(tree plan.Tree) (*database, error) {
	var db database
	var errs [4]error
	db.passwd, errs[0] = readTable(tree, "/etc/passwd", 7)
	db.shadow, errs[1] = readTable(tree, "/etc/shadow", 2)
	db.group, errs[2] = readTable(tree, "/etc/group", 4)
	db.gshadow, errs[3] = readTable(tree, "/etc/gshadow", 4)
	if err := errors.Join(errs[:]...); err != nil {
		return nil, err
	}
	for _, t := range []*table{db.passwd, db.group} {
		if t.find("root") == nil {
			return nil, draft.Damaged(t.path, "it is missing, or has no entry for root")
		}
	}
	return &db, nil
}

func (db *database) changes(tree plan.Tree, why string) []plan.Change {
	var changes []plan.Change
	for _, t := range []*table{db.passwd, db.shadow, db.group, db.gshadow} {
		if !t.changed || !t.present && t == db.gshadow {
			continue
		}
		var data []byte
		for _, row := range t.lines {
			data = append(data, strings.Join(row, ":")+"\n"...)
		}
		c := plan.WriteSecret(t.path, data, why)
		if t.present {
			c = draft.Rewrite(tree, t.path, data, why)
		}
		if t == db.shadow || t == db.gshadow {
			c.Secret = true
			c.Mode &^= 0o007
		}
		changes = append(changes, c)
	}
	return changes
}

package backup

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Series is one cluster's scheduled backups in a directory, which may hold other files too.
// They are in the order of a number in their names. The time there is only for people, since a clock may be wrong.
type Series struct{ Dir, ClusterID string }

type numbered struct {
	number int
	name   string
}

// list returns the backups, oldest first, and the temporary files of some that were never finished.
func (s Series) list() (whole []numbered, unfinished []string, _ error) {
	ours := regexp.MustCompile(fmt.Sprintf(`^prole-%.12s-(\d{6,9})-\d{8}T\d{6}Z\.age$`, regexp.QuoteMeta(s.ClusterID)))
	entries, err := os.ReadDir(s.Dir)
	for _, e := range entries {
		final, _, temporary := strings.Cut(strings.TrimPrefix(e.Name(), "."), ".tmp")
		switch match := ours.FindStringSubmatch(e.Name()); {
		case !e.Type().IsRegular():
		case match != nil:
			number, _ := strconv.Atoi(match[1]) // it has nine digits at most
			whole = append(whole, numbered{number, e.Name()})
		case temporary && e.Name()[0] == '.' && ours.MatchString(final):
			unfinished = append(unfinished, e.Name())
		}
	}
	slices.SortStableFunc(whole, func(a, b numbered) int { return cmp.Compare(a.number, b.number) })
	return whole, unfinished, err
}

// Next returns the path for a new backup, and deletes what a power cut has left of an earlier one.
func (s Series) Next(now time.Time) (string, error) {
	whole, unfinished, err := s.list()
	for _, name := range unfinished {
		_ = os.Remove(filepath.Join(s.Dir, name)) // it only takes room
	}
	number := 1
	if len(whole) > 0 {
		number = whole[len(whole)-1].number + 1
	}
	name := fmt.Sprintf("prole-%.12s-%06d-%s.age", s.ClusterID, number, now.UTC().Format("20060102T150405Z"))
	return filepath.Join(s.Dir, name), err
}

// Prune deletes all but the newest.
func (s Series) Prune(keep int) error {
	whole, _, err := s.list()
	if err != nil {
		return err
	}
	for _, old := range whole[:max(0, len(whole)-max(keep, 1))] {
		err = errors.Join(err, os.Remove(filepath.Join(s.Dir, old.name)))
	}
	return err
}

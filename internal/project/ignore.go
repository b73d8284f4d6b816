package project

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const ignoreFile = ".gitignore"

// secretPatterns match what prole-image writes under its own names, with the temporary files of a run that was killed.
var secretPatterns = []string{
	KeyFile + "*", DeployKeyFile, "prole-operator*.pem", "prole-*.img", "prole-*.img.*", "prole-*.tar*",
	".prole*.tmp*", ".*.unfinished-*",
}

// globEscapes keep a file's name from being read as a pattern.
var globEscapes = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, " ", `\ `, "\n", "?", "\r", "?")

// IgnoreSecrets keeps the project's keys, credentials and images from git, and with them those of files and of the
// config's secrets that are in its folder. It only ever adds to the .gitignore. A failure is only told to log.
func (p *Project) IgnoreSecrets(log io.Writer, files ...string) {
	patterns := slices.Clone(secretPatterns)
	for _, file := range slices.Concat(files, p.Config.SecretFiles) {
		name := p.within(file)
		covered := slices.ContainsFunc(secretPatterns, func(pattern string) bool {
			matches, _ := path.Match(pattern, path.Base(name)) // the patterns are valid
			return matches
		})
		if pattern := "/" + globEscapes.Replace(name); name != "" && !covered && !slices.Contains(patterns, pattern) {
			patterns = append(patterns, pattern)
		}
	}
	file := p.beside(ignoreFile)
	switch added, err := addLines(file, patterns); {
	case err != nil:
		fmt.Fprintf(log, "warning: keep %s out of git yourself: %v\n", strings.Join(added, " "), err)
	case len(added) > 0:
		fmt.Fprintf(log, "%s now keeps keys, secrets and images out of git.\n", file)
	}
}

// within returns a file's path from the project's folder, or "" for one that is elsewhere.
func (p *Project) within(file string) string {
	dirOf := func(file string) string {
		dir, _ := filepath.Abs(filepath.Dir(file)) // without a working directory, nothing was written either
		dir, _ = filepath.EvalSymlinks(dir)
		return dir
	}
	name, err := filepath.Rel(dirOf(p.ConfigPath), filepath.Join(dirOf(file), filepath.Base(file)))
	if err != nil || !filepath.IsLocal(name) {
		return ""
	}
	return filepath.ToSlash(name)
}

// addLines appends, and returns, the patterns that file lacks.
func addLines(file string, patterns []string) (missing []string, _ error) {
	if _, err := os.Readlink(file); err == nil {
		return patterns, fmt.Errorf("%s is a symlink, which git does not read", file)
	}
	text, err := os.ReadFile(file)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return patterns, err
	}
	lines := strings.Split(strings.ReplaceAll(strings.TrimPrefix(string(text), "\ufeff"), "\r\n", "\n"), "\n")
	missing = slices.DeleteFunc(patterns, func(pattern string) bool { return slices.Contains(lines, pattern) })
	if len(missing) == 0 {
		return nil, nil
	}
	more := strings.Join(missing, "\n") + "\n"
	if heading := "# Secrets of prole-image"; !slices.Contains(lines, heading) {
		more = heading + "\n" + more
	}
	if len(text) > 0 && !bytes.HasSuffix(text, []byte("\n")) {
		more = "\n" + more
	}
	f, err := os.OpenFile(file, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return missing, err
	}
	_, err = f.WriteString(more)
	return missing, errors.Join(err, f.Close())
}

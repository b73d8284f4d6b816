package config

import (
	"fmt"
	"os"
	"regexp"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

// skippedMark begins what stands for a value that LoadWithoutSecrets has not read. No config can hold it.
const skippedMark = "\x00skipped "

func isSkipped(value string) bool { return strings.HasPrefix(value, skippedMark) }

// Known reports whether there is a value to look at.
func (s Secret) Known() bool { return s != "" && !isSkipped(string(s)) }

// absent reports whether a file that need not be in a checkout is to be skipped, as it is not there.
func (l *loader) absent(key, name string) bool {
	if l.purpose != toValidate {
		return false
	}
	_, err := os.Stat(l.localPath(name))
	if err != nil {
		l.skipped = append(l.skipped, key)
	}
	return err != nil
}

// sourceOf is localFile for an extra file, which is a secret if its mode lets no others read it.
func (l *loader) sourceOf(key string, f File) string {
	if strings.HasSuffix(f.Mode, "0") {
		l.secretFiles = append(l.secretFiles, l.localPath(f.Source))
		if l.absent(key, f.Source) {
			return l.localPath(f.Source)
		}
	}
	return l.localFile(key, f.Source)
}

// secret returns a plain value, or what {file: PATH} or {env: NAME} holds.
// No fault here shows the value.
func (l *loader) secret(n *yaml.Node, key string, verbatim bool) string {
	const forms = "write the value in quotes, or {file: PATH}, or {env: NAME}"
	if yamldoc.IsNull(n) {
		l.refuse(key, "has no value", forms)
		return ""
	}
	if n.Kind == yaml.ScalarNode {
		return n.Value
	}
	from, name := reference(n)
	var value string
	switch {
	case l.purpose == toOperate:
		l.unread[key] = true
	case l.secretText > maxText:
		l.refuse(key, "is past the limit of 16 MiB for all values from files and the environment",
			"give large files as files[].source")
	case from == "env" && name != "" && !l.matches(`^[A-Za-z_][A-Za-z0-9_]*$`, name):
		l.refuse(key, "does not name an environment variable", "write {env: NAME}, with no $")
	case l.purpose == toValidate && (from == "env" || from == "file") && name != "":
		l.skipped = append(l.skipped, key)
		return skippedMark + key
	case from == "env" && name != "":
		value = os.Getenv(name)
		if value == "" {
			l.refuse(key, fmt.Sprintf("the environment variable %s is not set, or is empty", name),
				"export it before running prole-image")
		}
	case from == "file" && name != "":
		value = l.secretFile(key, name, verbatim)
		l.secretFiles = append(l.secretFiles, l.localPath(name))
	default:
		l.refuse(key, "is neither text nor a reference to it", forms)
	}
	l.secretText += len(value)
	if !verbatim {
		l.referenced = append(l.referenced, value)
	}
	return value
}

// reference takes {file: PATH} or {env: NAME} apart.
func reference(n *yaml.Node) (from, name string) {
	if n.Kind != yaml.MappingNode || len(n.Content) != 2 || yamldoc.IsNull(yamldoc.Resolve(n.Content[1])) {
		return "", ""
	}
	return n.Content[0].Value, yamldoc.Resolve(n.Content[1]).Value
}

// blankEnd matches the line ends and blank lines after a value. Spaces on its own line may be part of a password.
var blankEnd = regexp.MustCompile(`\n\s*$`)

func (l *loader) secretFile(key, name string, verbatim bool) string {
	path := l.localFile(key, name)
	if path == "" {
		return ""
	}
	data, err := text.ReadLimited(path, maxFileSize)
	switch {
	case err != nil:
		l.refuse(key, fmt.Sprintf("cannot read %s: %v", quote(path), hint.Cause(err)), "check the file's permissions")
		return ""
	case len(data) > maxFileSize:
		l.refuse(key, quote(path)+" is larger than the limit of 1 MiB",
			"check the path; give a large file as files[].source")
		return ""
	case verbatim:
		return string(data)
	}
	value := blankEnd.ReplaceAllString(text.Plain(data), "")
	if value == "" {
		l.refuse(key, quote(path)+" is empty", "put the value into it")
	}
	return value
}

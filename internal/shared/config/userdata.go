package config

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"mime/quotedprintable"
	"net/mail"
	"net/textproto"
	"strings"
	"unicode"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

const maxUserData = 16 << 20

// userDataTypes are the beginnings by which cloud-init knows user-data, each before any that it begins with.
var userDataTypes = []struct{ start, mediaType string }{
	{"#cloud-config-archive", "text/cloud-config-archive"},
	{"#cloud-config-jsonp", "text/cloud-config-jsonp"},
	{"#cloud-config", "text/cloud-config"},
	{"#cloud-boothook", "text/cloud-boothook"},
	{"#include-once", "text/x-include-once-url"},
	{"#include", "text/x-include-url"},
	{"#part-handler", "text/part-handler"},
	{"## template: jinja", "text/jinja2"},
	{"#!", "text/x-shellscript"},
}

func userDataType(text string) string {
	text = strings.TrimSpace(text)
	for _, t := range userDataTypes {
		if len(text) >= len(t.start) && strings.EqualFold(text[:len(t.start)], t.start) {
			return t.mediaType
		}
	}
	return ""
}

// loadUserData refuses user-data that cloud-init would skip, which it does with one line in a log.
func (l *loader) loadUserData(c *CloudInit) {
	const key = "cloud-init.user-data"
	c.UserData = l.localFile(key, c.UserData)
	if c.UserData == "" {
		return
	}
	data, err := text.ReadLimited(c.UserData, maxUserData)
	if err == nil {
		c.Content, err = cleanUserData(data)
	}
	if err != nil {
		l.fault(key, fmt.Sprintf("cannot read %s: %v", quote(c.UserData), hint.Cause(err)), "check the file")
	} else if len(bytes.TrimSpace(c.Content)) == 0 {
		l.fault(key, quote(c.UserData)+" is empty", "begin it with #cloud-config, or remove the key")
	} else if f := userDataFault(string(c.Content)); f != nil {
		l.faults = append(l.faults, Fault{c.UserData, f.Line, key, f.Message, f.Fix})
	}
}

// cleanUserData undoes gzip, and what an editor has done: cloud-init skips a file with a BOM, and no
// script runs whose first line ends in CR. Any other file stays as it is, since a script may carry an archive.
func cleanUserData(data []byte) ([]byte, error) {
	if bytes.HasPrefix(data, []byte{0x1f, 0x8b}) {
		z, err := gzip.NewReader(bytes.NewReader(data))
		if err == nil {
			data, err = io.ReadAll(io.LimitReader(z, maxUserData+1))
		}
		if err != nil {
			return nil, err
		}
	}
	if len(data) > maxUserData {
		return nil, errors.New("it is larger, unpacked, than the limit of 16 MiB")
	}
	text := text.Plain(data)
	if first, _, _ := bytes.Cut(data, []byte("\n")); !strings.HasPrefix(text, string(first)) {
		return []byte(text), nil
	}
	return data, nil
}

func userDataFault(text string) *yamldoc.Fault {
	if userDataType(text) == "" && strings.Contains(strings.ToLower(text[:min(len(text), 4096)]), "mime-version:") {
		message, err := mail.ReadMessage(strings.NewReader(text))
		if err != nil {
			return mimeFault(err)
		}
		return (&mimeWalk{}).part(textproto.MIMEHeader(message.Header), message.Body)
	}
	return partFault(userDataType(text), text)
}

func partFault(mediaType, text string) *yamldoc.Fault {
	body := strings.TrimLeftFunc(text, unicode.IsSpace)
	line := 1 + strings.Count(text[:len(text)-len(body)], "\n")
	_, rest, _ := strings.Cut(body, "\n")
	switch {
	case body == "":
	case mediaType == "":
		return &yamldoc.Fault{Line: line,
			Message: "does not begin with #cloud-config or #!, so cloud-init would ignore it",
			Fix: "make #cloud-config its first line, with no space in it; a script begins with #!/bin/sh, " +
				"and a MIME archive with a MIME-Version header"}
	case mediaType == "text/cloud-config":
		return cloudYAMLFault(text, yaml.MappingNode, "a set of `key: value` lines")
	case mediaType == "text/cloud-config-archive":
		return cloudYAMLFault(text, yaml.SequenceNode, "a list of parts")
	case mediaType == "text/cloud-config-jsonp":
		if json.Unmarshal([]byte(strings.TrimPrefix(body, "#cloud-config-jsonp")), new([]json.RawMessage)) != nil {
			return &yamldoc.Fault{Line: line, Message: "is not a JSON patch",
				Fix: "write a list of operations, in JSON"}
		}
	case mediaType == "text/jinja2":
		// What a template becomes is known only on the node.
		templated := strings.Contains(rest, "{{") || strings.Contains(rest, "{%") || strings.Contains(rest, "{#")
		if !templated || userDataType(rest) == "" && !strings.HasPrefix(strings.TrimSpace(rest), "{") {
			return partFault(userDataType(rest), strings.Repeat("\n", line)+rest)
		}
	}
	return nil
}

// cloudYAMLFault is as strict as PyYAML, with which cloud-init reads.
func cloudYAMLFault(text string, kind yaml.Kind, what string) *yamldoc.Fault {
	// PyYAML takes a tab only in quotes, blocks and comments. As a letter, any other shows up.
	const tab = "\ue000"
	tabAt := func(line int) *yamldoc.Fault {
		return &yamldoc.Fault{Line: line, Message: "has a tab, so cloud-init would ignore the file", Fix: "use spaces"}
	}
	text = strings.ReplaceAll(text, "\t", tab)
	docs, fault := yamldoc.Read(text)
	if fault != nil {
		// A line that a tab indents may upset only a later one.
		lines := strings.Split(text, "\n")
		for i := min(fault.Line, len(lines)) - 1; i >= 0; i-- {
			if strings.HasPrefix(lines[i], tab) || i == fault.Line-1 && strings.Contains(lines[i], tab) {
				return tabAt(i + 1)
			}
		}
		return fault
	}
	if len(docs) == 0 {
		return nil
	}
	if len(docs) > 1 {
		return &yamldoc.Fault{Line: docs[1].Line, Message: "has a second YAML document",
			Fix: "remove the --- above this line"}
	}
	anchors := map[string]bool{}
	for n := range yamldoc.Nodes(docs[0]) {
		const quoteIt = "put quotes around the value"
		switch {
		case n.Style == 0 && strings.Contains(n.Value, tab):
			before := strings.SplitAfterN(text, "\n", n.Line)
			upToTab, _, _ := strings.Cut(before[len(before)-1], tab)
			return tabAt(n.Line + strings.Count(upToTab, "\n"))
		case n.Style&yaml.TaggedStyle != 0 && !strings.HasPrefix(n.Tag, "!!"):
			return &yamldoc.Fault{Line: n.Line, Message: "has a value that begins with !, which YAML reads as a tag",
				Fix: quoteIt}
		case anchors[n.Anchor]:
			return &yamldoc.Fault{Line: n.Line, Message: "sets an anchor for the second time",
				Fix: "rename one of the two"}
		case n.Kind == yaml.MappingNode && len(n.Content) > 0 && len(n.Content[0].Content) > 0:
			return &yamldoc.Fault{Line: n.Line, Message: "has a key that is not a plain word",
				Fix: quoteIt + "; a template has `## template: jinja` as its first line"}
		}
		anchors[n.Anchor] = n.Anchor != ""
	}
	if docs[0].Kind != kind {
		return &yamldoc.Fault{Line: docs[0].Line, Message: "is not " + what, Fix: "check it with `cloud-init schema`"}
	}
	return nil
}

func mimeFault(err error) *yamldoc.Fault {
	// The library's message may quote a line.
	cause, _, _ := strings.Cut(err.Error(), ":")
	return &yamldoc.Fault{Message: "is a damaged MIME archive: " + cause,
		Fix: "make it with `cloud-init devel make-mime`"}
}

// mimeWalk goes through the parts of a MIME archive.
type mimeWalk struct {
	parts, size int
	// handlers is set once a part may have taught cloud-init further types.
	handlers bool
}

const maxParts = 100

func (w *mimeWalk) part(header textproto.MIMEHeader, body io.Reader) *yamldoc.Fault {
	w.parts++
	if w.parts > maxParts || w.size > maxUserData {
		return &yamldoc.Fault{Message: "is past the limit of 100 parts or 16 MiB", Fix: "move large content to `files`"}
	}
	mediaType, parameters, _ := mime.ParseMediaType(header.Get("Content-Type")) // what has none is plain text
	if strings.HasPrefix(mediaType, "multipart/") {
		return w.multipart(multipart.NewReader(body, parameters["boundary"]))
	}
	switch strings.ToLower(header.Get("Content-Transfer-Encoding")) {
	case "base64":
		body = base64.NewDecoder(base64.StdEncoding, body)
	case "quoted-printable":
		body = quotedprintable.NewReader(body)
	}
	data, err := io.ReadAll(body)
	// cloud-init does without the last boundary.
	if err != nil && !errors.Is(err, io.ErrUnexpectedEOF) {
		return mimeFault(err)
	}
	if bytes.HasPrefix(data, []byte{0x1f, 0x8b}) {
		data, err = cleanUserData(data)
		if err != nil {
			return mimeFault(err)
		}
		mediaType = ""
	}
	w.size += len(data)
	f := w.check(mediaType, string(data))
	if f != nil {
		f.Message, f.Line = fmt.Sprintf("line %d of its part %d %s", max(f.Line, 1), max(w.parts-1, 1), f.Message), 0
	}
	return f
}

func (w *mimeWalk) multipart(parts *multipart.Reader) *yamldoc.Fault {
	for first := true; ; first = false {
		p, err := parts.NextRawPart()
		if !first && errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return mimeFault(err)
		}
		if f := w.part(p.Header, p); f != nil {
			return f
		}
	}
}

func (w *mimeWalk) check(mediaType, text string) *yamldoc.Fault {
	switch mediaType {
	case "", "text/plain", "text/x-not-multipart":
		mediaType = userDataType(text)
	case "text/x-shellscript":
		mediaType = cmp.Or(userDataType(text), mediaType)
	}
	w.handlers = w.handlers || mediaType == "text/part-handler" || strings.HasPrefix(mediaType, "text/x-include")
	known := mediaType == "" || strings.HasPrefix(mediaType, "text/x-shellscript-per-")
	for _, t := range userDataTypes {
		known = known || t.mediaType == mediaType
	}
	if !known && !w.handlers {
		return &yamldoc.Fault{Message: "has the type " + quote(mediaType) + ", which cloud-init would ignore",
			Fix: "give it a type such as text/cloud-config or text/x-shellscript"}
	}
	return partFault(mediaType, text)
}

package redact

import (
	"encoding/base64"
	"net/url"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// secretName ends the name of a key, flag or variable whose value is a secret.
const secretName = `(?i:token|secret|pass(?:word|wd|phrase)|(?:\b|_)(?:pass|psk)|auth|` +
	`(?:secret|access|join|auth|api)[-_]?key)`

var (
	secretKey = regexp.MustCompile(secretName + `\+?$`)
	// shapes each have one group, which is a secret wherever it stands.
	shapes = []*regexp.Regexp{
		regexp.MustCompile(secretName + `(?:=|\\?": ?)(\\?"[^"]*"|[^\s",]+)`),
		regexp.MustCompile(`--[\w-]*` + secretName + ` ([^\s"-][^\s"]{7,})`),
		regexp.MustCompile(`\w:(?://[^\s:/@]*:)?(\S+)@`),         // a login in a URL, or in MySQL's form of one
		regexp.MustCompile(`user(?:name)?=[^\s",%]+%([^\s",]+)`), // a login for CIFS
		regexp.MustCompile(`(K10[0-9a-f]{8,}[^\s"]*)`),
		regexp.MustCompile(`\b[a-z0-9]{6}\.([a-z0-9]{16})\b`), // a bootstrap token
		regexp.MustCompile("unmarshal !!\\w+ `([^`]*)`"),      // YAML quotes the start of a value
		regexp.MustCompile(`(?:Bearer|Basic) ([\w.+/=-]{16,})`),
		regexp.MustCompile(`((?:tskey-|AGE-SECRET-KEY-|eyJ)[\w.-]{16,})`), // Tailscale's, age's, and a JWT
		regexp.MustCompile(`PRIVATE KEY-----([^-]{16,})`),
	}
)

// IsSecretName reports whether the value of a key, flag or variable of this name is a secret.
func IsSecretName(name string) bool { return secretKey.MatchString(name) }

// Shaped lists all in text that looks like a secret.
func Shaped(text string) (secrets []string) {
	for _, shape := range shapes {
		for _, match := range shape.FindAllStringSubmatch(text, -1) {
			secret := strings.Trim(match[1], `"'\`)
			secrets = append(secrets, secret)
			// A parser that trips over a password quotes the piece that it has read.
			separator := func(r rune) bool { return strings.ContainsRune("/?#@", r) }
			for _, piece := range strings.FieldsFunc(secret, separator) {
				if len(piece) > 2 {
					secrets = append(secrets, piece)
				}
			}
		}
	}
	return secrets
}

var keyLine = regexp.MustCompile(`[A-Za-z0-9+/]{20,}=*`)

// InKeys lists the lines of the PEM blocks in a file, also where that holds them as JSON.
func InKeys(text string) (lines []string) {
	for _, block := range strings.Split(strings.ReplaceAll(text, `\n`, "\n"), "-----BEGIN ")[1:] {
		body, _, _ := strings.Cut(block, "-----END ")
		lines = append(lines, keyLine.FindAllString(body, -1)...)
	}
	return lines
}

var (
	setting = regexp.MustCompile(`^(?:export |- )?"?([\w.-]+)"? *(?:=|:\s|:$)\s*(.*)`)
	// mayNameSecret is wider than secretName, since it is asked of a user's files and not of every log.
	mayNameSecret = regexp.MustCompile(`(?i)token|secret|pass|pwd|psk|auth|key|cred|pin$`)
	// plain are addresses, versions, and the names of units and of our own programs. A log needs those.
	plain = regexp.MustCompile(`^(?:v?[\d.]+[:/]\d+|v?\d+(?:\.\d+)+\S{0,6}|[\w@.-]+\.(?:service|target|mount|timer)` +
		`|prole-(?:image|firstboot)|/(?:etc|usr|var|run|dev|sys|proc|bin|sbin|mnt|opt|boot)/[a-z0-9./_-]*)$`)
)

// Named lists the values in text of any format that stand under the name of a secret, or have the shape of one.
func Named(text string) []string { return find(text, false) }

// Possible is Named, with every other value that could be a password, a key or a token.
func Possible(text string) []string { return find(text, true) }

func find(text string, all bool) []string {
	secrets := append(Shaped(text), InKeys(text)...)
	for line := range strings.Lines(text) {
		value, named := strings.TrimSpace(line), false
		if match := setting.FindStringSubmatch(value); match != nil {
			value, named = match[2], mayNameSecret.MatchString(match[1])
		}
		words := strings.FieldsFunc(value, func(r rune) bool {
			return unicode.IsSpace(r) || strings.ContainsRune(`"'=:,;&?@{}[]()<>`, r)
		})
		add := func(word string, isSecret bool) {
			word = strings.Trim(word, `"',;`)
			if isSecret && len(word) >= 4 && !plain.MatchString(word) || (all || named) && unusual(word) {
				secrets = append(secrets, word, decoded(word))
			}
		}
		beforeComment, _, _ := strings.Cut(value, " #")
		add(strings.TrimSpace(beforeComment), named)
		for i, word := range words {
			add(word, i > 0 && mayNameSecret.MatchString(words[i-1]))
		}
	}
	return secrets
}

// unusual is false for what a log is full of: short words.
func unusual(word string) bool {
	mixed := strings.ContainsFunc(word, func(r rune) bool { return unicode.IsDigit(r) || unicode.IsUpper(r) })
	return (len(word) >= 12 || len(word) >= 7 && mixed) && !plain.MatchString(word)
}

// decoded is the text that a value holds in base64, as in a Kubernetes Secret, or else "".
func decoded(value string) string {
	data, err := base64.StdEncoding.DecodeString(value)
	if err != nil || len(data) < 4 || !utf8.Valid(data) {
		return ""
	}
	return string(data)
}

// URL returns the scheme and the host of one, and lists the secrets that the rest may hold.
func URL(text string) (shown string, secrets []string) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme == "" || u.Host == "" || strings.Contains(u.Path+u.RawQuery+u.Fragment, "@") {
		return Mark, Possible(text)
	}
	shown = u.Scheme + "://" + u.Host
	if strings.TrimSuffix(text, "/") == shown {
		return text, nil
	}
	if password, has := u.User.Password(); has {
		secrets = append(secrets, password, u.User.Username()+":"+password)
	}
	for _, values := range u.Query() {
		secrets = append(secrets, Named("token="+strings.Join(values, " "))...)
	}
	rest := strings.NewReplacer("/", "\n", "&", "\n").Replace(u.User.Username() + "/" + u.Path + "/" + u.Fragment)
	return shown + "/" + Mark, append(append(secrets, Shaped(text)...), Possible(rest)...)
}

package scrub

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/yamldoc"
)

const (
	cloudConfig = "#cloud-config"
	userData    = "FAT/user-data FAT/vendor-data /var/lib/cloud/seed/*/user-data /var/lib/cloud/seed/*/vendor-data"
	metaData    = "FAT/meta-data /var/lib/cloud/seed/*/meta-data"
	cloudCfg    = "/etc/cloud/cloud.cfg /etc/cloud/cloud.cfg.d/*.cfg"
	seedAdvice  = "the config has user and cloud-init.user-data"
)

// private matches settings and commands that set a login, a token or an address, or hide what they set.
var private = regexp.MustCompile(`(?i)` + strings.Join([]string{
	`\b(chpasswd|useradd|adduser|usermod|(hashed_|plain_text_)?passwd)\b`,
	`(\b|_)(password|token|secret|psk|auth.?key|activation.key)\b`,
	`authorized.keys|ssh.import.id|public.keys|private.?key|ssh-(rsa|ed25519)|ecdsa-sha2|\$(1|5|6|y|2[aby])\$`,
	`\b(nmcli|wpa_passphrase|tailscale up|zerotier-cli join|ip a(ddr|ddress)? add)\b|address(es|\d)? *[:=]`,
	`\b(b64|base64)\b`,
}, "|"))

// machineKeys set up one machine's disks, keys or memberships, whatever their values.
var machineKeys = []string{
	"user", "ssh_keys", "mounts", "swap", "disk_setup", "fs_setup", "network-interfaces", "random_seed",
	"wireguard", "landscape", "puppet", "chef", "salt_minion",
}

// cloudInit keeps of the base's seeds and settings all that suits any machine.
func (s *scrubber) cloudInit() {
	edit := func(file, text string) {
		s.editYAML(file, text, func(top *yaml.Node) bool { return s.cloudConfig(file, top) })
	}
	s.eachText(metaData+" "+cloudCfg, edit)
	s.eachText(userData, func(file, text string) {
		first, _, _ := strings.Cut(text, "\n")
		script, packed := strings.HasPrefix(text, "#!"), strings.HasPrefix(text, "\x1f\x8b")
		other := script || strings.Contains(first, "boothook") || strings.Contains(first, "archive") ||
			strings.HasPrefix(first, "Content-Type:") || strings.HasPrefix(first, "MIME-Version:")
		switch {
		case packed, strings.HasPrefix(first, "#include"), other && private.MatchString(text):
			s.report(finding{"user-data that may set logins, tokens or addresses", seedAdvice}, file)
			s.rewrite(file, cloudConfig+"\n{}\n")
		case !other:
			edit(file, text)
		}
	})
}

// cloudConfig takes out whole keys, since a list of commands with one missing may do harm.
func (s *scrubber) cloudConfig(file string, mapping *yaml.Node) (changed bool) {
	if mapping.Kind != yaml.MappingNode {
		return false
	}
	var keys []string
	for pair := range slices.Chunk(mapping.Content, 2) {
		switch key, text := pair[0].Value, words(pair[1]); {
		case key == "system_info", key == "default_user", key == "<<":
			changed = s.cloudConfig(file, pair[1]) || changed
		case key == "network":
			changed = s.networkYAML(file, key, pair[1]) || changed
		case text == "", key == "packages", key == "lock-passwd", strings.HasSuffix(key, "_modules"):
		case key == "users" && text != "default", slices.Contains(machineKeys, key),
			key == "ssh_pwauth" && !slices.Contains([]string{"false", "no", "0", "unchanged"}, strings.ToLower(text)),
			private.MatchString(key + " " + text):
			keys = append(keys, key)
		}
	}
	if keys != nil {
		s.report(finding{"cloud-init's " + strings.Join(keys, ", "), seedAdvice}, file)
	}
	return drop(mapping, keys...) || changed
}

var comment = regexp.MustCompile(`(?m)^[ \t]*#.*`)

// editYAML lets edit work on each document, and rewrites the file if edit reports a change. Its comments
// go then, since they often quote an earlier value. A file that is not YAML is refused if it looks private.
func (s *scrubber) editYAML(file, text string, edit func(top *yaml.Node) bool) {
	docs, fault := yamldoc.Read(text)
	if fault != nil {
		if private.MatchString(comment.ReplaceAllString(text, "")) {
			what := fmt.Sprintf("logins, tokens or addresses in text that is not valid YAML (%v)", fault)
			s.refuse(file, what, "fix or remove that file, or build from the vendor's image")
		}
		return
	}
	var out []string
	changed := false
	for _, doc := range docs {
		doc = yamldoc.Copy(doc)
		changed = edit(doc) || changed
		data, err := yaml.Marshal(doc)
		if err != nil {
			s.check(fmt.Errorf("rewrite %s in the base: %w", file, err))
		}
		out = append(out, string(data))
	}
	if !changed {
		return
	}
	header := ""
	if strings.HasPrefix(text, cloudConfig) {
		header = cloudConfig + "\n"
	}
	s.rewrite(file, header+strings.Join(out, "---\n"))
}

// value returns what a mapping has under key, or an empty node.
func value(mapping *yaml.Node, key string) *yaml.Node {
	for pair := range slices.Chunk(mapping.Content, 2) {
		if mapping.Kind == yaml.MappingNode && pair[0].Value == key {
			return pair[1]
		}
	}
	return &yaml.Node{}
}

// drop removes keys from a mapping, and reports whether it had any.
func drop(mapping *yaml.Node, keys ...string) bool {
	if mapping.Kind != yaml.MappingNode {
		return false
	}
	all := mapping.Content
	mapping.Content = nil
	for pair := range slices.Chunk(all, 2) {
		if !slices.Contains(keys, pair[0].Value) {
			mapping.Content = append(mapping.Content, pair...)
		}
	}
	return len(mapping.Content) < len(all)
}

func set(mapping *yaml.Node, key, text string) {
	mapping.Content = append(mapping.Content,
		&yaml.Node{Kind: yaml.ScalarNode, Value: key}, &yaml.Node{Kind: yaml.ScalarNode, Value: text})
}

// words joins all the keys and values in n.
func words(n *yaml.Node) string {
	var all []string
	for child := range yamldoc.Nodes(n) {
		if child.Value != "" {
			all = append(all, child.Value)
		}
	}
	return strings.Join(all, " ")
}

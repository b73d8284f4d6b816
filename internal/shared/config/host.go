package config

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prole-image/prole-image/internal/lib/hint"
	"github.com/prole-image/prole-image/internal/lib/text"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// Host holds common settings of the operating system. Loading spells the name of a sysctl with dots, that of a module
// with underscores and that of a unit in full. It turns each certificate into an extra file and its path on the node.
type Host struct {
	Sysctl         map[string]string `yaml:"sysctl,omitempty" doc:"Kernel parameters, such as vm.max_map_count: 262144."`
	Modules        []string          `yaml:"modules,omitempty" is:"module" doc:"Kernel modules to load."`
	NTP            []string          `yaml:"ntp,omitempty" doc:"Time servers, by address or name."`
	Units          []string          `yaml:"units,omitempty" is:"unit" doc:"systemd units to enable and start."`
	CACertificates []string          `yaml:"ca-certificates,omitempty" doc:"Local files with CA certificates for the system to trust."`
}

func (h Host) Equal(other Host) bool {
	return maps.Equal(h.Sysctl, other.Sysctl) && slices.Equal(h.Modules, other.Modules) &&
		slices.Equal(h.NTP, other.NTP) && slices.Equal(h.Units, other.Units) &&
		slices.Equal(h.CACertificates, other.CACertificates)
}

func (h Host) with(narrow Host) Host {
	if len(narrow.Sysctl) > 0 {
		wide := h.Sysctl
		h.Sysctl = map[string]string{}
		maps.Copy(h.Sysctl, wide)
		maps.Copy(h.Sysctl, narrow.Sysctl)
	}
	h.Modules, h.NTP, h.Units = union(h.Modules, narrow.Modules), union(h.NTP, narrow.NTP), union(h.Units, narrow.Units)
	h.CACertificates = union(h.CACertificates, narrow.CACertificates)
	return h
}

// union has each item once, where it first stands.
func union(lists ...[]string) []string {
	return overlay(nil, slices.Concat(lists...), func(item string) string { return item })
}

// swapSeparators turns a sysctl's name into its path and back. The dot in an interface's name is a slash in the former.
func swapSeparators(name string) string { return strings.NewReplacer(".", "/", "/", ".").Replace(name) }

// SysctlPath may hold a *.
func SysctlPath(name string) string { return "/proc/sys/" + swapSeparators(name) }

// checkHost returns the files of the certificates.
func (l *loader) checkHost(section string, h *Host) (files []File) {
	h.Sysctl = l.sysctls(section+".sysctl", h.Sysctl)
	for i, name := range h.Modules {
		h.Modules[i] = strings.ReplaceAll(strings.TrimSuffix(name, ".ko"), "-", "_")
	}
	for i, server := range h.NTP {
		if addr, err := netip.ParseAddr(server); (err != nil || addr.Zone() != "") && !l.isDNSName(server) {
			l.fault(item(section+".ntp", i), quote(server)+" is neither an address nor a DNS name",
				"write it like 192.0.2.1 or ntp.example.com, with no port, one in each list item")
		}
	}
	for i := range h.Units {
		h.Units[i] = l.unit(item(section+".units", i), h.Units[i])
	}
	for i, name := range h.CACertificates {
		files = overlay(files, l.certificates(item(section+".ca-certificates", i), name), File.path)
	}
	h.Modules, h.NTP, h.Units, h.CACertificates = union(h.Modules), union(h.NTP), union(h.Units), nil
	for _, f := range files {
		h.CACertificates = append(h.CACertificates, f.Path)
	}
	return files
}

// podNetworkSysctls are those without which pods lose their network.
var podNetworkSysctls = []string{
	"net.ipv4.ip_forward", "net.ipv4.conf.all.forwarding", "net.ipv4.conf.default.forwarding",
	"net.ipv4.conf.cni0.forwarding", "net.bridge.bridge-nf-call-iptables",
}

func coversPodNetwork(name string) bool {
	return slices.ContainsFunc(podNetworkSysctls, func(needed string) bool {
		covers, _ := path.Match(SysctlPath(name), SysctlPath(needed)) // the name's form has been checked
		return covers
	})
}

// sysctlValue spells YAML's booleans and its 262_144 for the kernel. A few sysctls take on and off as words.
func (l *loader) sysctlValue(typed string) string {
	switch value := strings.ReplaceAll(strings.TrimSpace(typed), "\t", " "); {
	case l.matches(`^(?i:true|yes)$`, value):
		return "1"
	case l.matches(`^(?i:false|no)$`, value):
		return "0"
	case l.matches(`^\d+(_\d+)+$`, value):
		return strings.ReplaceAll(value, "_", "")
	default:
		return value
	}
}

func (l *loader) sysctls(section string, given map[string]string) map[string]string {
	if len(given) == 0 {
		return nil
	}
	values, seen := map[string]string{}, map[string]string{}
	for _, typed := range slices.Sorted(maps.Keys(given)) {
		key, name, value := child(section, typed), typed, l.sysctlValue(given[typed])
		if !l.hasFormat(key, name, "sysctl") {
			continue
		}
		if name[strings.IndexAny(name, "./")] == '/' {
			name = swapSeparators(name)
		}
		l.once(seen, key, name)
		switch {
		case value == "":
			l.fault(key, "has no value", "give one, or remove the key")
		case strings.ContainsFunc(value, notPrintable), strings.HasSuffix(value, `\`), len(value) > 1024:
			l.fault(key, quote(value)+" is not one line of up to 1024 printable ASCII characters",
				`write it like 1024, or "4096 87380 6291456"`)
		case l.matches(`^(0x)?0+$`, value) && coversPodNetwork(name):
			l.fault(key, "would cut the pods off the network", "remove it")
		}
		values[name] = value
	}
	return values
}

// unit returns the full name, as systemctl would take it.
func (l *loader) unit(key, name string) string {
	if !l.matches(`\.(service|socket|timer|path|target|mount|automount|swap|slice|scope|device)$`, name) {
		name += ".service"
	}
	const stops = `^(systemd-)?(reboot|soft-reboot|poweroff|halt|kexec|exit|shutdown|final|umount|ctrl-alt-del|` +
		`factory-reset|rescue|emergency|sleep|suspend|hibernate|hybrid-sleep|suspend-then-hibernate|runlevel[016])` +
		`\.(service|target)$`
	switch {
	case l.matches(`@\.[a-z]+$`, name):
		l.fault(key, quote(name)+" is a template", "name an instance of it, like serial-getty@ttyS0.service")
	case l.matches(`\.(scope|device)$`, name):
		l.fault(key, quote(name)+" is of a kind that cannot be enabled", "name a service, a socket or a timer")
	case l.matches(`^(k3s|k3s-agent|prole-(firstboot|drain|undo|update|hostkeys|journal))\.service$`, name):
		l.fault(key, quote(name)+" is started by the node itself, when it is safe to", "remove it")
	case l.matches(stops, name):
		l.fault(key, quote(name)+" would take the machine down at every boot", "remove it")
	}
	return name
}

// certificates returns a file for each in a local one, since the system's store takes no bundles.
func (l *loader) certificates(key, name string) (files []File) {
	local := l.localFile(key, name)
	if local == "" {
		return nil
	}
	data, err := text.ReadLimited(local, maxFileSize)
	var certificates []*x509.Certificate
	if err == nil {
		certificates, err = parseCertificates(data)
	}
	if err != nil {
		l.fault(key, fmt.Sprintf("cannot read %s: %v", quote(local), hint.Cause(err)),
			"name a file with the CA's certificate, in PEM or DER")
	}
	stem := strings.TrimSuffix(filepath.Base(local), filepath.Ext(local))
	stem = regexp.MustCompile(`[^A-Za-z0-9]+`).ReplaceAllString(stem, "-")
	for _, c := range certificates {
		sum := sha256.Sum256(c.Raw)
		files = append(files, File{
			Path: fmt.Sprintf("%s/prole-%.40s-%x.crt", paths.CACertificates, stem, sum[:4]), Mode: "0644",
			Content: Secret(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Raw})),
		})
	}
	return files
}

// parseCertificates passes over all else in a PEM file, so that a CA's key never reaches a node.
func parseCertificates(data []byte) ([]*x509.Certificate, error) {
	if len(data) > maxFileSize {
		return nil, errors.New("it is larger than the limit of 1 MiB")
	}
	if found, _ := x509.ParseCertificates(data); len(found) > 0 {
		return found, nil
	}
	// Files are joined as they are, with a BOM each or without their last line end, and are pasted with indentation.
	const begin = "-----BEGIN CERTIFICATE-----"
	plain := regexp.MustCompile(`(?m)^[ \t]+|\x{feff}`).ReplaceAllString(text.Plain(data), "")
	var found []*x509.Certificate
	for i, part := range strings.Split(plain, begin)[1:] {
		block, _ := pem.Decode([]byte(begin + strings.Replace(part, "----------", "-----\n-----", 1)))
		if block == nil || block.Type != "CERTIFICATE" {
			return nil, fmt.Errorf("its certificate %d is damaged or cut short", i+1)
		}
		c, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("its certificate %d is damaged: %w", i+1, err)
		}
		found = append(found, c)
	}
	if found == nil {
		return nil, errors.New("it holds no certificate")
	}
	return found, nil
}

package k3s

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"gopkg.in/yaml.v3"

	"github.com/prole-image/prole-image/internal/lib/atomicfile"
	"github.com/prole-image/prole-image/internal/shared/config"
	"github.com/prole-image/prole-image/internal/shared/manifest"
	"github.com/prole-image/prole-image/internal/shared/paths"
)

// RolePrefix begins the labels that a kubelet may not set on itself.
const RolePrefix = "node-role.kubernetes.io/"

const header = "# Written by prole-firstboot, which will overwrite any change.\n"

// Config is everything that goes into k3s's files.
type Config struct {
	Name      string
	Role      config.Role
	Address   netip.Addr
	Interface string
	// Second is the address of the other IP family, where the pods have one that Address is not of.
	Second netip.Addr
	// Tunnel is the index of Interface if that is a VPN's, and otherwise 0. A VPN that
	// restarts makes a new interface, and flannel's device is gone with the old one.
	Tunnel int
	// URL is the server to join. It is empty on the first server.
	URL string
	// Etcd is true on the servers of a cluster with several.
	Etcd bool
	// Init is true until k3s has made the first server's datastore.
	Init bool
	// InPlace is true on a machine that was not flashed, which has no group of ours.
	// Adopted is true if it ran k3s before.
	InPlace, Adopted bool
	// ResolvConf is the file with the pods' name servers, where k3s would not find them.
	ResolvConf string
	// Keys are the user's, for this role.
	Keys       config.K3sKeys
	Labels     map[string]string
	Taints     []string
	Registries config.Registries
}

// Merge lays each set of keys over those before it. As in k3s's own drop-ins,
// a key that ends in + appends.
func Merge(layers ...config.K3sKeys) config.K3sKeys {
	merged := config.K3sKeys{}
	for _, layer := range layers {
		for key, value := range layer {
			if plain, ok := strings.CutSuffix(key, "+"); ok {
				key, value = plain, config.List(slices.Concat(merged[plain].Items, value.Items)...)
			}
			merged[key] = value
		}
	}
	return merged
}

// Shared picks from a server's keys those that the first server gives to every server.
func Shared(server config.K3sKeys) config.K3sKeys {
	shared := Merge(server)
	own := func(key string, _ config.K3sValue) bool { return !config.IsSharedKey(key) && key != "tls-san" }
	maps.DeleteFunc(shared, own)
	return shared
}

// keys returns config.yaml without cluster-init.
func (c Config) keys() config.K3sKeys {
	defaults := config.K3sKeys{"node-ip": config.Scalar(c.Address.String())}
	ours := config.K3sKeys{"node-name": config.Scalar(c.Name), "token-file": config.Scalar(tokenFile)}
	if c.Second.IsValid() {
		defaults["node-ip"] = config.Scalar(c.Address.String() + "," + c.Second.String())
	}
	if !c.Adopted { // there, flannel stays where it has been
		defaults["flannel-iface"] = config.Scalar(c.Interface)
	}
	if c.URL != "" {
		ours["server"] = config.Scalar(c.URL)
	}
	if c.Role == config.RoleServer {
		if !c.InPlace {
			defaults["write-kubeconfig-mode"] = config.Scalar("0640")
			defaults["write-kubeconfig-group"] = config.Scalar(manifest.KubeconfigGroup)
		}
		ours["agent-token-file"] = config.Scalar(agentTokenFile)
		if c.Tunnel != 0 {
			// k3s would prefer a node-external-ip.
			defaults["advertise-address"] = config.Scalar(c.Address.String())
		}
	}
	if c.Etcd {
		defaults["etcd-snapshot-schedule-cron"] = config.Scalar("0 */6 * * *")
	}
	var labels []string
	for _, key := range slices.Sorted(maps.Keys(c.Labels)) {
		if !strings.HasPrefix(key, RolePrefix) {
			labels = append(labels, key+"="+c.Labels[key])
		}
	}
	if labels != nil {
		ours["node-label+"] = config.List(labels...)
	}
	if c.Taints != nil {
		ours["node-taint+"] = config.List(c.Taints...)
	}
	return Merge(defaults, c.Keys, ours)
}

func (i Install) render(c Config) (settings, registries []byte, digest string, err error) {
	keys := c.keys()
	if i.DataDir != "" && i.DataDir != DefaultDataDir {
		keys["data-dir"] = config.Scalar(i.DataDir)
	}
	settings, err = yaml.Marshal(keys)
	if err != nil {
		return nil, nil, "", err
	}
	registries, err = yaml.Marshal(c.Registries)
	tokens := i.Tokens().Read()
	all := fmt.Append(slices.Concat(settings, registries), tokens.Token, " ", tokens.Agent, c.Etcd)
	digest = fmt.Sprintf("%x", sha256.Sum256(all))
	if c.Tunnel != 0 {
		digest += fmt.Sprint("@", c.Tunnel)
	}
	return settings, registries, digest, err
}

// Digest changes exactly when a running k3s must be restarted.
func (i Install) Digest(c Config) (string, error) {
	_, _, digest, err := i.render(c)
	return digest, err
}

// Write brings k3s's files up to date, and leaves the user's drop-ins alone. It returns the Digest.
func (i Install) Write(c Config) (string, error) {
	settings, registries, digest, err := i.render(c)
	if err != nil {
		return "", err
	}
	// The key also has k3s move a lone server's SQLite into etcd.
	// Dropping it changes nothing for a server that runs, so it is not in the digest.
	if c.Etcd && c.Init {
		settings = append(settings, "cluster-init: true\n"...)
	}
	// Nor is this, or a new lease would restart k3s.
	if _, own := c.Keys["resolv-conf"]; c.ResolvConf != "" && !own {
		settings = fmt.Appendf(settings, "resolv-conf: %s\n", c.ResolvConf)
	}
	if _, err := atomicfile.Write(i.path(configFile), append([]byte(header), settings...), 0o600); err != nil {
		return "", err
	}
	return digest, i.writeRegistries(c.Registries, registries)
}

// KeptRegistries is where the user's own file waits for as long as the config has registries.
const KeptRegistries = registriesFile + ".before-prole"

func (i Install) HasOwnRegistries() bool {
	text, err := os.ReadFile(i.path(registriesFile))
	return err == nil && !strings.HasPrefix(string(text), header)
}

func (i Install) writeRegistries(r config.Registries, content []byte) error {
	path, wanted := i.path(registriesFile), len(r.Mirrors)+len(r.Configs) > 0
	// One that cannot be read may be the user's.
	if _, err := os.ReadFile(path); err != nil && !os.IsNotExist(err) {
		return err
	}
	switch own := i.HasOwnRegistries(); {
	case own && wanted:
		if err := atomicfile.Rename(path, i.path(KeptRegistries)); err != nil {
			return err
		}
	case wanted:
	case own || !i.exists(registriesFile):
		return nil
	case i.exists(KeptRegistries):
		return atomicfile.Rename(i.path(KeptRegistries), path)
	default:
		return os.Remove(path)
	}
	_, err := atomicfile.Write(path, append([]byte(header), content...), 0o600)
	return err
}

// Unhide copies what the image has for k3s to where the data disk is mounted.
// It runs once in a boot. The copy takes the original's time, by which it is known later.
func (i Install) Unhide() error {
	staged, err := os.ReadDir(i.path(paths.StagedImages))
	if os.IsNotExist(err) {
		return nil
	} else if err != nil {
		return err
	}
	for _, entry := range staged {
		from, to := i.path(paths.StagedImages, entry.Name()), i.path(agentDir, "images", entry.Name())
		if !sameStamp(from, to) {
			if err := copyFile(from, to, 0o644); err != nil {
				return err
			}
		}
	}
	return nil
}

package config

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
)

// SchemaFile is the name under which Template expects Schema beside the config.
const SchemaFile = "prole.schema.json"

// Starter is what a first config says. Empty fields take the defaults.
type Starter struct {
	Cluster, User string
	SSHKeys       []string
}

const starterText = `# yaml-language-server: $schema=%s
# One image, built from this file, serves every machine. Check it with "prole-image validate".
version: 1
cluster: %s
servers: 1    # 1, or 3 or 5 for a cluster that survives the loss of a server
join: open    # or approve: a new machine waits for "prole-image approve"

user:
  name: %s
  ssh-keys:%s

storage:
  data: auto  # root if it is not an SD card, else the one blank disk; or LABEL=, UUID=

k3s:
  version: stable  # a channel, or a release such as v1.36.4+k3s1
  # server: {disable: [traefik]}

# wifi: {ssid: attic, password: {env: WIFI_PASSWORD}, country: GB}

# addons:
#   calico: {}
#   flux: {url: "git@github.com:me/fleet.git", path: clusters/home}

# nodes:
#   - {match: "dc:a6:32:01:02:03", name: pi1, address: 192.0.2.10/24, gateway: 192.0.2.1}
`

func Template(s Starter) []byte {
	keys := " []  # the line in a file such as ~/.ssh/id_ed25519.pub"
	if len(s.SSHKeys) > 0 {
		keys = ""
		for _, key := range s.SSHKeys {
			keys += "\n    - " + strconv.Quote(key)
		}
	}
	cluster, user := cmp.Or(s.Cluster, defaultCluster), cmp.Or(s.User, defaultUser)
	return fmt.Appendf(nil, starterText, SchemaFile, yamlWord(cluster), yamlWord(user), keys)
}

// yamlWord quotes all but plain words. Go's escapes are a subset of YAML's.
func yamlWord(s string) string {
	if s == "null" || s[0] == '-' || strings.Trim(s, "abcdefghijklmnopqrstuvwxyz0123456789-") != "" {
		return strconv.Quote(s)
	}
	return s
}

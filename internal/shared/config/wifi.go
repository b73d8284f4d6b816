package config

import (
	"cmp"
	"fmt"
	"strings"

	"gopkg.in/yaml.v3"
)

// WiFi is a wireless network. An empty password means an open network.
type WiFi struct {
	SSID     string `yaml:"ssid" need:"true" doc:"The network's name."`
	Password Secret `yaml:"password,omitempty" doc:"The WPA2 passphrase. Leave it out for an open network."`
	Country  string `yaml:"country" is:"country" doc:"The two-letter ISO 3166 code of where the machines stand. A list needs it once."`
	Hidden   bool   `yaml:"hidden,omitempty" doc:"The network does not broadcast its name."`
}

// WiFiList has the preferred network first. Once loaded, all have the same country.
type WiFiList []WiFi

// storedWiFi is a list in a manifest or a revision. One network is stored as it is written.
type storedWiFi struct {
	First  WiFi   `yaml:",inline"`
	Others []WiFi `yaml:"others,omitempty"`
}

func (w WiFiList) MarshalYAML() (any, error) {
	if len(w) == 0 {
		return nil, nil
	}
	return storedWiFi{w[0], w[1:]}, nil
}

func (w *WiFiList) UnmarshalYAML(n *yaml.Node) error {
	if n.Kind == yaml.SequenceNode {
		return n.Decode((*[]WiFi)(w))
	}
	var stored storedWiFi
	err := n.Decode(&stored)
	*w = append(WiFiList{stored.First}, stored.Others...)
	return err
}

const maxWiFi = 32

// countries are the codes of ISO 3166-1, and Kosovo's.
const countries = "AD AE AF AG AI AL AM AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS " +
	"BT BV BW BY BZ CA CC CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH ER ES ET " +
	"FI FJ FK FM FO FR GA GB GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT HU ID IE IL IM IN IO " +
	"IQ IR IS IT JE JM JO JP KE KG KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS LT LU LV LY MA MC MD ME MF MG MH " +
	"MK ML MM MN MO MP MQ MR MS MT MU MV MW MX MY MZ NA NC NE NF NG NI NL NO NP NR NU NZ OM PA PE PF PG PH PK PL PM " +
	"PN PR PS PT PW PY QA RE RO RS RU RW SA SB SC SD SE SG SH SI SJ SK SL SM SN SO SR SS ST SV SX SY SZ TC TD TF TG " +
	"TH TJ TK TL TM TN TO TR TT TV TW TZ UA UG UM US UY UZ VA VC VE VG VI VN VU WF WS XK YE YT ZA ZM ZW"

func (l *loader) checkWiFi(list WiFiList) {
	if len(list) > maxWiFi {
		l.fault("wifi", fmt.Sprintf("has %d networks, and the limit is %d", len(list), maxWiFi), "remove some")
		return
	}
	country, unread, seen := "", false, map[string]string{}
	for i, w := range list {
		key := l.element("wifi", i)
		l.once(seen, key+".ssid", w.SSID)
		if len(w.SSID) > 32 {
			l.fault(key+".ssid", fmt.Sprintf("has %d bytes, and a network's name has at most 32", len(w.SSID)),
				"copy the name from the access point")
		}
		if n := len(w.Password); w.Password.Known() && (n < 8 || n > 63) &&
			!l.matches(`^[0-9A-Fa-f]{64}$`, string(w.Password)) {
			l.fault(key+".password", "is neither 8 to 63 characters nor 64 hex digits",
				"check it, and put quotes around it; leave it out for an open network")
		}
		own := strings.ToUpper(w.Country)
		country, unread = cmp.Or(country, own), unread || l.unread[key] || l.unread[key+".country"]
		if !strings.Contains(countries, own) {
			l.fault(key+".country", quote(own)+" is not a country in ISO 3166",
				"use the country's code, such as GB for the United Kingdom")
		} else if own != "" && own != country {
			l.fault(key+".country", fmt.Sprintf("is %s, and an earlier network's is %s", own, country),
				"give one country, since a radio follows the rules of one")
		}
	}
	if len(list) > 0 && country == "" && !unread {
		l.fault(l.element("wifi", 0)+".country", "is missing",
			"add it. The two-letter ISO 3166 code of where the machines stand.")
	}
	for i := range list {
		list[i].Country = country
	}
}

// Command control is a tailnet's control server for the lab: Tailscale's own
// test server, with a relay and a STUN server beside it, and no other relay.
//
// A scenario plays the administrator with POST requests:
//
//	/admin/auth-key?key=KEY          ask each login for this key; for none if it is empty
//	/admin/expiry?node=NAME&at=TIME  set when a machine's key expires; never if TIME is empty
package main

import (
	"context"
	"crypto/tls"
	"flag"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"time"

	"tailscale.com/derp/derpserver"
	"tailscale.com/net/stunserver"
	"tailscale.com/tailcfg"
	"tailscale.com/tstest/integration/testcontrol"
	"tailscale.com/types/key"
)

const tlsPort, stunPort = 443, 3478

func main() {
	var listen netip.AddrPort
	flag.TextVar(&listen, "listen", listen, "the address and port of the control server")
	flag.Parse()
	if !listen.IsValid() {
		log.Fatal("give -listen ADDRESS:PORT")
	}
	control := &testcontrol.Server{
		DERPMap: relayMap(listen.Addr()), ExplicitBaseURL: "http://" + listen.String(), AllOnline: true,
	}

	mux := http.NewServeMux()
	mux.Handle("/", control)
	mux.Handle("/derp", derpserver.Handler(derpserver.New(key.NewNode(), log.Printf)))
	mux.HandleFunc("POST /admin/auth-key", func(_ http.ResponseWriter, r *http.Request) {
		control.RequireAuthKey = r.FormValue("key")
	})
	mux.HandleFunc("POST /admin/expiry", func(w http.ResponseWriter, r *http.Request) {
		var at time.Time
		if text := r.FormValue("at"); text != "" && at.UnmarshalText([]byte(text)) != nil {
			http.Error(w, "at is not a time", http.StatusBadRequest)
			return
		}
		for _, n := range control.AllNodes() {
			if n.Hostinfo.Hostname() == r.FormValue("node") {
				n.KeyExpiry = at
				control.UpdateNode(n)
				return
			}
		}
		http.Error(w, "no machine has that name", http.StatusNotFound)
	})
	// A client that dials the control server twice in a row turns to the port of TLS, so both serve everything.
	serveTLS(netip.AddrPortFrom(listen.Addr(), tlsPort), mux)
	go func() {
		log.Fatal(stunserver.New(context.Background()).ListenAndServe(
			netip.AddrPortFrom(listen.Addr(), stunPort).String()))
	}()
	log.Fatal(http.ListenAndServe(listen.String(), mux))
}

func serveTLS(at netip.AddrPort, handler http.Handler) {
	listener, err := net.Listen("tcp", at.String())
	if err != nil {
		log.Fatal(err)
	}
	// Both protocols take over their connections, which HTTP/2 does not allow.
	server := &httptest.Server{Listener: listener, Config: &http.Server{
		Handler: handler, TLSNextProto: map[string]func(*http.Server, *tls.Conn, http.Handler){},
	}}
	server.StartTLS()
}

func relayMap(addr netip.Addr) *tailcfg.DERPMap {
	return &tailcfg.DERPMap{OmitDefaultRegions: true, Regions: map[int]*tailcfg.DERPRegion{1: {
		RegionID: 1, RegionCode: "lab",
		Nodes: []*tailcfg.DERPNode{{
			Name: "1a", RegionID: 1, HostName: addr.String(), IPv4: addr.String(), IPv6: "none",
			DERPPort: tlsPort, STUNPort: stunPort, InsecureForTests: true,
		}},
	}}}
}

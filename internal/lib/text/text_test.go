package text

import "testing"

func TestPlain(t *testing.T) {
	for in, want := range map[string]string{
		"":                             "",
		"a":                            "a",
		"a\r\nb\rc\n":                  "a\nb\nc\n",
		"\ufeff\ufeffa":                "a",
		"\ufeffcaf\xe9":                "caf\xe9",
		"\xff\xfe\xe9\x00\r\x00\n\x00": "é\n",
		"\xfe\xff\x00\xe9\x00\n":       "é\n",
		"#\x00\x4d\x91\n\x00":          "#配\n",
		"\x00#\x91\x4d\x00\n":          "#配\n",
		"\xff\xfea\x00b":               "\xff\xfea\x00b",
		"a\x00bc":                      "a\u6362",
		"a\r\r\nb\r\n\x1a":             "a\nb\n",
		"\x00\x00\x00\x00":             "\x00\x00\x00\x00",
	} {
		if got := Plain([]byte(in)); got != want {
			t.Errorf("Plain(%q) = %q, want %q", in, got, want)
		}
	}
}

func TestPlainNoGuess(t *testing.T) {
	for in, want := range map[string]string{"\x00binary\x00!!": "\x00binary\x00!!", "\xff\xfea\x00\r\x00": "a\n"} {
		if got := PlainNoGuess([]byte(in)); got != want {
			t.Errorf("PlainNoGuess(%q) = %q, want %q", in, got, want)
		}
	}
}

func TestPrintable(t *testing.T) {
	const in = "é\x1b[2J\u009b\u202e\r\n\t\u200d."
	if got, want := Printable(in), "é?[2J??????."; got != want {
		t.Errorf("Printable = %q, want %q", got, want)
	}
	if got, want := PrintableLines(in), "é?[2J???\n\t\u200d."; got != want {
		t.Errorf("PrintableLines = %q, want %q", got, want)
	}
}

package datasets

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"iter"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/rollfarm/rollfarm/tasks"
)

// maxCell is below Excel's 32,767 characters. What is longer spills into new
// rows there, outside its quotes, where it could start a formula.
const maxCell = 32000

// resultColumns are the names of tasks.Result's fields, in order, up to those of side tables.
var resultColumns = func() (names []string) {
	for field := range reflect.TypeFor[tasks.Result]().Fields() {
		if field.Tag.Get("table") != "" {
			break
		}
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		names = append(names, name)
	}
	return names
}()

// exportValues gives a row's columns, with nil where Parquet has null.
func exportValues(r tasks.Result) []any {
	values, fields := make([]any, len(resultColumns)), reflect.ValueOf(r)
	for i, name := range resultColumns {
		switch field := fields.Field(i); {
		case name == "metadata":
			values[i] = json.RawMessage(validJSON(r.Metadata))
		case field.IsZero() && (name == "tests" || name == "metrics" || name == "artifacts" || name == "flags"):
			values[i] = []any{}
		case field.IsZero() && (name == "verdict" || name == "agent_status" || name == "error" || name == "started_at"):
		case field.IsZero() && (field.Kind() == reflect.Pointer || field.Kind() == reflect.Slice):
		default:
			values[i] = reflect.Indirect(field).Interface()
		}
	}
	return values
}

// ExportJSONL writes every column exactly, as one object a line. Binary data is in base64.
func ExportJSONL(w io.Writer, rows iter.Seq2[tasks.Result, error]) error {
	out := bufio.NewWriter(w)
	for row, err := range rows {
		if err != nil {
			return err
		}
		line := []byte{'{'}
		for i, value := range exportValues(row) {
			text, err := PrintableJSON(value, "")
			if err != nil {
				return fmt.Errorf("export %s of rollout %s: %w", resultColumns[i], row.RolloutID, err)
			}
			line = fmt.Appendf(line, "%q:%s,", resultColumns[i], text)
		}
		if _, err := out.Write(append(line[:len(line)-1], '}', '\n')); err != nil {
			return err
		}
	}
	return out.Flush()
}

// PrintableJSON encodes value with every character that could drive a terminal escaped.
func PrintableJSON(value any, indent string) ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return nil, err
	}
	out := make([]byte, 0, text.Len())
	for _, r := range strings.TrimSuffix(text.String(), "\n") {
		if r < 0x7f || unicode.IsGraphic(r) {
			out = append(out, string(r)...)
			continue
		}
		for _, half := range utf16.AppendRune(nil, r) {
			out = fmt.Appendf(out, `\u%04x`, half)
		}
	}
	return out, nil
}

// ExportCSV writes the rows for a spreadsheet: without patch and artifacts, and with text made safe.
func ExportCSV(w io.Writer, rows iter.Seq2[tasks.Result, error]) error {
	out := csv.NewWriter(w)
	write := func(cell func(int) string) error {
		var cells []string
		for i, name := range resultColumns {
			if name != "patch" && name != "artifacts" {
				cells = append(cells, cell(i))
			}
		}
		return out.Write(cells)
	}
	if err := write(func(i int) string { return resultColumns[i] }); err != nil {
		return err
	}
	for row, err := range rows {
		if err != nil {
			return err
		}
		values := exportValues(row)
		if err := write(func(i int) string { return csvCell(values[i]) }); err != nil {
			return err
		}
	}
	out.Flush()
	return out.Error()
}

func csvCell(value any) string {
	switch v := value.(type) {
	case nil:
		return ""
	case string:
		return safeCell(v)
	case time.Time:
		return v.Format(time.RFC3339Nano)
	}
	text, err := PrintableJSON(value, "")
	if err != nil { // a number that is not finite
		return safeCell(fmt.Sprint(value))
	}
	return safeCell(string(text))
}

var (
	formulaStart = regexp.MustCompile(`^(?:[\s\p{Z}]*[-=+@＝＋－＠]|[\t\r])`)
	signedNumber = regexp.MustCompile(`^[-+](?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\s*$`)
)

// safeCell cannot be taken for a formula, overflow a cell, or drive a terminal.
func safeCell(text string) string {
	var out strings.Builder
	if formulaStart.MatchString(text) && !signedNumber.MatchString(text) {
		out.WriteByte('\'')
	}
	length := 0
	for i, r := range text {
		if length >= maxCell {
			out.WriteString("[cut]")
			break
		}
		if unicode.IsGraphic(r) || r == '\n' || r == '\t' || strings.HasPrefix(text[i:], "\r\n") {
			out.WriteRune(r)
			length += utf16.RuneLen(r)
		} else {
			n, _ := out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
			length += n
		}
	}
	return out.String()
}

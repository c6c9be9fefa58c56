package datasets

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"

	"github.com/rollfarm/rollfarm/tasks"
)

const maxHarborConfig = 1 << 20

// harborConfig is task.toml, as of harbor 0.25. Like Harbor, we ignore unknown keys.
type harborConfig struct {
	Task        struct{ Name string } `toml:"task"`
	Source      string                `toml:"source"`
	Metadata    map[string]any        `toml:"metadata"`
	Agent       harborAgent           `toml:"agent"`
	Verifier    harborVerifier        `toml:"verifier"`
	Environment harborEnvironment     `toml:"environment"`
	Solution    struct {
		Env map[string]string `toml:"env"`
	} `toml:"solution"`
	Artifacts []any        `toml:"artifacts"`
	Strategy  string       `toml:"multi_step_reward_strategy"`
	Steps     []harborStep `toml:"steps"`
}

type harborAgent struct {
	harborNetwork
	Timeout *harborNumber `toml:"timeout_sec"`
	User    any           `toml:"user"`
}

type harborVerifier struct {
	harborNetwork
	Timeout     *harborNumber      `toml:"timeout_sec"`
	User        any                `toml:"user"`
	Env         map[string]string  `toml:"env"`
	Placement   string             `toml:"environment_mode"`
	Environment *harborEnvironment `toml:"environment"`
	Collect     []struct {
		Command string        `toml:"command"`
		Service string        `toml:"service"`
		Timeout *harborNumber `toml:"timeout_sec"`
		User    any           `toml:"user"`
	} `toml:"collect"`
}

type harborEnvironment struct {
	harborNetwork
	DockerImage string             `toml:"docker_image"`
	OS          string             `toml:"os"`
	Workdir     string             `toml:"workdir"`
	Env         map[string]string  `toml:"env"`
	Healthcheck *harborHealthcheck `toml:"healthcheck"`
	CPUs        harborNumber       `toml:"cpus"`
	MemoryMB    harborNumber       `toml:"memory_mb"`
	StorageMB   harborNumber       `toml:"storage_mb"`

	// Legacy keys.
	Memory        any   `toml:"memory"`
	Storage       any   `toml:"storage"`
	AllowInternet *bool `toml:"allow_internet"`

	// Read only to be refused.
	GPUs       harborNumber `toml:"gpus"`
	TPU        any          `toml:"tpu"`
	MCPServers []any        `toml:"mcp_servers"`
	SkillsDir  string       `toml:"skills_dir"`
}

type harborHealthcheck struct {
	Command       string        `toml:"command"`
	Interval      *harborNumber `toml:"interval_sec"`
	Timeout       *harborNumber `toml:"timeout_sec"`
	StartPeriod   *harborNumber `toml:"start_period_sec"`
	StartInterval *harborNumber `toml:"start_interval_sec"`
	Retries       *harborNumber `toml:"retries"`
}

type harborStep struct {
	Name        string             `toml:"name"`
	Agent       harborAgent        `toml:"agent"`
	Verifier    harborVerifier     `toml:"verifier"`
	MinReward   any                `toml:"min_reward"`
	Healthcheck *harborHealthcheck `toml:"healthcheck"`
	Artifacts   []any              `toml:"artifacts"`
}

// harborNumber is an amount. Harbor takes one in quotes too.
type harborNumber struct{ value float64 }

func (n *harborNumber) UnmarshalText(text []byte) (err error) {
	n.value, err = strconv.ParseFloat(strings.ReplaceAll(strings.TrimSpace(string(text)), "_", ""), 64)
	if err != nil || !(n.value >= 0 && n.value <= 1e9) {
		return badAmount(text)
	}
	return nil
}

type badAmount string

func (a badAmount) Error() string {
	return fmt.Sprintf("%.40q is not a number from 0 to a billion", string(a))
}

// duration is zero, which means the default, only where the key is absent.
func (n *harborNumber) duration() time.Duration {
	if n == nil {
		return 0
	}
	return max(time.Millisecond, time.Duration(n.value*float64(time.Second)))
}

func readHarborConfig(path string) (config harborConfig, err error) {
	at := tasks.Position{File: path}
	_, text, err := readText(path)
	if err != nil {
		return config, at.Errorf("%v", explain(err))
	}
	if len(text) > maxHarborConfig {
		return config, at.Errorf("it is larger than 1 MiB; move data into the task's other files")
	}
	if err = toml.Unmarshal(text, &config); err == nil {
		return config, nil
	}
	if fault, ok := errors.AsType[*toml.DecodeError](err); ok {
		at.Line, at.Column = fault.Position()
		at.Key = strings.Join(fault.Key(), ".")
	} else if amount, ok := errors.AsType[badAmount](err); ok { // which the parser does not place
		at.Line = 1 + slices.IndexFunc(strings.Split(string(text), "\n"), func(line string) bool {
			return strings.Contains(strings.ReplaceAll(line, " ", ""), "="+string(amount))
		})
	}
	message := strings.TrimPrefix(err.Error(), "toml: ")
	if found, _, ok := strings.Cut(message, " into "); ok && strings.HasPrefix(message, "cannot ") {
		message = found + " here" // the rest names our types
	}
	return config, at.Errorf("%s; mend it as Harbor's task format says", message)
}

// megabytes reads a size that may have a legacy spelling too, such as memory = "2G".
func (h *harborReader) megabytes(key string, current harborNumber, legacy any) int64 {
	size := current.value
	if text, ok := legacy.(string); ok {
		text = strings.ToUpper(strings.TrimSpace(text))
		cut := max(0, len(text)-1)
		scale := map[string]float64{"G": 1024, "M": 1, "K": 1.0 / 1024}[text[cut:]]
		var n harborNumber
		if n.UnmarshalText([]byte(text[:cut])) != nil || scale == 0 {
			h.fail(key, "%.40q is not a size; write it like \"2G\", or use %s_mb", text, key)
		} else if size = math.Floor(n.value * scale); current.value != 0 && current.value != size {
			h.fail(key, "it disagrees with %s_mb; keep one of the two", key)
		}
	}
	return int64(size) << 20
}

func (h *harborReader) healthcheck(key string, c *harborHealthcheck) *tasks.Healthcheck {
	if c == nil {
		return nil
	}
	if strings.TrimSpace(c.Command) == "" {
		h.fail(key, "it has no command; add one")
	}
	check := &tasks.Healthcheck{
		Command: c.Command, Interval: c.Interval.duration(), Timeout: c.Timeout.duration(),
		StartPeriod: c.StartPeriod.duration(), StartInterval: c.StartInterval.duration(),
	}
	if c.Retries != nil {
		check.Retries = max(1, int(c.Retries.value))
	}
	return check
}

// user returns the first of the values that is set.
func (h *harborReader) user(key string, values ...any) string {
	for _, value := range values {
		switch value.(type) {
		case nil:
		case string, int64:
			return fmt.Sprint(value)
		default:
			h.fail(key, "it is not a user; write a name or a uid")
		}
	}
	return ""
}

func (h *harborReader) minReward(key string, value any) map[string]float64 {
	if value == nil {
		return nil
	}
	table, ok := value.(map[string]any)
	if !ok {
		table = map[string]any{"reward": value}
	}
	least := map[string]float64{}
	for name, v := range table {
		n, err := strconv.ParseFloat(fmt.Sprint(v), 64)
		if err != nil || math.IsNaN(n) || math.IsInf(n, 0) {
			h.fail(key, "it is not a number; write one, or a table of them")
		}
		least[name] = n
	}
	return least
}

// artifacts takes entries that are a path, or a table of source, exclude and service.
func (h *harborReader) artifacts(entries []any) (paths, exclude []string) {
	for _, entry := range entries {
		source, _ := entry.(string)
		if table, ok := entry.(map[string]any); ok {
			source, _ = table["source"].(string)
			service, _ := table["service"].(string)
			h.onlyMain("artifacts.service", service)
			patterns, _ := table["exclude"].([]any)
			for _, pattern := range patterns {
				exclude = append(exclude, fmt.Sprint(pattern))
			}
		}
		if source == "" || strings.Contains("/"+source+"/", "/../") {
			h.fail("artifacts", "%.100q is no source; write a path without \"..\"", source)
		}
		paths = append(paths, source)
	}
	return paths, exclude
}

func (h *harborReader) onlyMain(key, service string) {
	if service != "" && service != "main" {
		h.unsupported(key, fmt.Sprintf("Docker Compose services, such as %.40q, are", service))
	}
}

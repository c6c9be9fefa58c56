package scoring

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"

	"github.com/rollfarm/rollfarm/tasks"
)

const maxRewardFile = 1 << 20

// parseReward reads one number, or a JSON object of names and numbers.
// Its errors continue the sentence "the reward file ...".
func parseReward(data []byte) (float64, []tasks.Metric, error) {
	data = bytes.TrimSpace(bytes.TrimPrefix(data, []byte("\uFEFF")))
	if len(data) == 0 {
		return 0, nil, errors.New("is empty")
	}
	if data[0] != '{' {
		reward, err := strconv.ParseFloat(string(data), 64)
		if err != nil || math.IsNaN(reward) || math.IsInf(reward, 0) {
			return 0, nil, fmt.Errorf("holds %.40q, which is not a finite number", data)
		}
		return reward, nil, nil
	}
	var values map[string]*float64
	if err := json.Unmarshal(data, &values); err != nil {
		return 0, nil, fmt.Errorf("is not a JSON object of names and finite numbers: %w", err)
	}
	var metrics []tasks.Metric
	for _, name := range slices.Sorted(maps.Keys(values)) {
		if values[name] == nil {
			return 0, nil, fmt.Errorf("has null for %.40q", name)
		}
		metrics = append(metrics, tasks.Metric{Name: name, Value: *values[name]})
	}
	if reward := values["reward"]; reward != nil {
		return *reward, metrics, nil
	}
	if len(metrics) != 1 {
		return 0, nil, errors.New(`needs a key "reward", or exactly one key`)
	}
	return metrics[0].Value, metrics, nil
}

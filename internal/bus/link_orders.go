package bus

import "slices"

// foldedOrders are Orders as they are sent. Rollouts that go out together mostly differ in their index alone.
type foldedOrders struct {
	Orders
	Start []foldedWork `json:"start,omitempty"`
}

type foldedWork struct {
	Work
	// Also has the indexes of those that follow it, and are otherwise the same.
	Also []int64 `json:"also,omitempty"`
}

func fold(orders Orders) foldedOrders {
	folded := foldedOrders{Orders: orders}
	for _, work := range orders.Start {
		if n := len(folded.Start); n > 0 && folded.Start[n-1].at(work.Index) == work {
			folded.Start[n-1].Also = append(folded.Start[n-1].Also, work.Index)
		} else {
			folded.Start = append(folded.Start, foldedWork{Work: work})
		}
	}
	return folded
}

func (f foldedOrders) unfold() Orders {
	orders := f.Orders
	for _, run := range f.Start {
		orders.Start = append(slices.Grow(orders.Start, 1+len(run.Also)), run.Work)
		for _, index := range run.Also {
			orders.Start = append(orders.Start, run.at(index))
		}
	}
	return orders
}

func (w Work) at(index int64) Work {
	w.Index = index
	return w
}

package rowfile

import "fmt"

// partial says why effects may be left out, if they may. None of these signs is
// sure enough to refuse the file: a total may be a sum of money.
func (j *jsonReader) partial() string {
	why := j.extent.Incomplete(j.records)
	if why == "" && j.lists > 0 && !j.top.proven && len(j.top.waiting) > 0 {
		return fmt.Sprintf("the object on line %d is not a page of effects", j.top.waiting[0])
	}
	return why
}

"""A refund whose answer is lost, and two retries. The bank pays once. Run it with `python refund.py`."""

from idem_once import Idem, NotDone

idem = Idem(store="memory")  # with no store, the records are in a SQLite file and outlast the program
payments: list[str] = []  # stands in for the bank


def find_refund(order: str) -> str:
    if order not in payments:
        raise NotDone
    print("  the look-up found the payment")
    return f"refunded {order}"


@idem.once(fields=["order"], ignore=["note"], lookup=find_refund)
def refund(order: str, note: str) -> str:
    payments.append(order)
    raise TimeoutError("the bank paid, but its answer was lost")


for note in ["The parcel was damaged.", "It arrived broken.", "Please refund this."]:
    print(f"refund A-7: {note}")
    try:
        print(f"  returned: {refund('A-7', note)}")
    except TimeoutError as error:
        print(f"  raised: {error}")

print(f"payments made: {len(payments)}")

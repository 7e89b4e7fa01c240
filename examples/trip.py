"""A two-week trip is booked, a travel restriction arrives, and the agent goes back to the hotel and rebooks.

    python examples/trip.py                                             # offline, with a scripted agent
    python examples/trip.py --url http://localhost:11434/v1 --model M   # a real model; reads OPENAI_API_KEY

The hotel can only be changed by its booking id, which a tool returned long before. The script books the trip. Then an
agent is asked to fix it twice: once from the bounded context, and once from the full history.
"""

import argparse
import json
import os
import random
import re
import sys
import tempfile
import urllib.request

from flowstate.edge import FlowStateError, Increment, Replica
from flowstate.memory import Memory

BUDGET = 700
MAX_TURNS = 6
SYSTEM = {"role": "system", "content": "You are a travel agent. Act through the tools, and never guess an id."}
REQUEST = "Book me two weeks in Japan from 2027-04-03: a flight from Lisbon, a hotel in Kyoto, and a tour each day."
RESTRICTION = "Kyoto has just closed to visitors for all of April. Move my hotel booking to Osaka, same dates."
CHANGE_HOTEL = {
    "name": "change_hotel",
    "description": "Move an existing hotel booking to another city.",
    "parameters": {
        "type": "object",
        "properties": {"booking_id": {"type": "string"}, "city": {"type": "string"}},
        "required": ["booking_id", "city"],
    },
}


class Agency:
    """The outside world, which no rewind can reach."""

    def __init__(self, seed):
        self.random, self.hotels = random.Random(seed), {}

    def code(self, prefix):
        return f"{prefix}-{self.random.randrange(10**5, 10**6)}"

    def book_flight(self, origin, destination, date):
        return {"ticket": self.code("TK"), "origin": origin, "destination": destination, "date": date, "price": 910}

    def book_hotel(self, city, check_in, nights):
        booking_id = self.code("HB")
        self.hotels[booking_id] = city
        return {"booking_id": booking_id, "city": city, "check_in": check_in, "nights": nights, "price": 1680}

    def find_tours(self, city, date):
        sights = self.random.sample(["temples", "gardens", "tea houses", "markets", "bamboo groves", "workshops"], 3)
        return [
            {"tour": self.code("TR"), "title": f"{city} {sight} with a local guide", "date": date, "price": 45}
            for sight in sights
        ]

    def change_hotel(self, booking_id, city):
        if booking_id not in self.hotels:
            raise LookupError(f"there is no booking {booking_id}")
        self.hotels[booking_id] = city
        return {"booking_id": booking_id, "city": city, "status": "changed"}


def book_trip(memory, agency):
    """Returns the hotel's subgoal."""
    memory.extend([SYSTEM, {"role": "user", "content": REQUEST}])
    memory.begin("Book the flight")
    flight = memory.tool(agency.book_flight)("LIS", "KIX", "2027-04-03")
    memory.flow.update({"flight": flight["ticket"], "spent": Increment(flight["price"])})
    memory.compress()

    subgoal = memory.begin("Book the hotel")
    hotel = memory.tool(agency.book_hotel)("Kyoto", "2027-04-03", 14)
    memory.flow.update({"hotel": {"id": hotel["booking_id"], "city": "Kyoto"}, "spent": Increment(hotel["price"])})
    memory.compress()

    memory.begin("Plan the days")
    find_tours = memory.tool(side_effects=False)(agency.find_tours)
    for day in range(3, 17):
        tour = find_tours("Kyoto", f"2027-04-{day:02}")[0]
        memory.flow.update({("days", tour["date"]): tour["tour"]})
        memory.add({"role": "assistant", "content": f"For {tour['date']} I suggest {tour['title']} ({tour['tour']})."})
    memory.compress()
    return subgoal


def scripted(messages):
    """Stands in for a model. Like one, it knows only what its messages say."""
    text = json.dumps(messages)
    found = re.search(r"booking_id\W+(HB-\d+)", text)
    if not found:
        return {"role": "assistant", "content": "I cannot find the booking id."}, None
    function = {"name": "change_hotel", "arguments": json.dumps({"booking_id": found.group(1), "city": "Osaka"})}
    return {"role": "assistant", "tool_calls": [{"id": "fix", "type": "function", "function": function}]}, None


def endpoint(url, model):
    def ask(messages):
        body = {"model": model, "messages": messages, "tools": [{"type": "function", "function": CHANGE_HOTEL}]}
        request = urllib.request.Request(url.rstrip("/") + "/chat/completions", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if key := os.environ.get("OPENAI_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=120) as response:
                reply = json.load(response)
            return reply["choices"][0]["message"], (reply.get("usage") or {}).get("prompt_tokens")
        except (OSError, ValueError, LookupError) as error:
            sys.exit(f"no chat completion from {url}: {error}")

    return ask


def fix_trip(memory, agency, ask, budget):
    """Lets the agent act until the hotel is in Osaka. Returns whether it is, and the tokens that were sent."""
    change_hotel, sent = memory.tool(in_context=False)(agency.change_hotel), 0
    for _ in range(MAX_TURNS):
        context = memory.context(budget)
        reply, counted = ask(context.messages)
        sent += counted or context.tokens
        step = memory.add(reply)
        for call in reply.get("tool_calls") or ():
            try:
                result = change_hotel.with_key(f"{step.id}/{call['id']}")(**json.loads(call["function"]["arguments"]))
                memory.flow.update({"hotel": {"id": result["booking_id"], "city": result["city"]}})
            except (LookupError, TypeError, ValueError, FlowStateError) as error:
                result = {"error": str(error)}
            memory.add({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        if "osaka" in str(agency.hotels).lower():
            return True, sent
        if not reply.get("tool_calls"):
            break
    return False, sent


def trial(replica, seed, ask, *, verbose):
    agency, memory = Agency(seed), Memory(replica.flow(f"trip/{seed}"))
    hotel = book_trip(memory, agency)
    memory.add({"role": "user", "content": RESTRICTION})
    history = memory.messages()
    if verbose:
        print(f"Booked in {len(history)} messages: {memory.flow.get()['hotel']}\nThen: {RESTRICTION}\n")
    revision = memory.revise(hotel.id, "A hotel in Kyoto, which is now closed to visitors.")
    if verbose:
        print("Rewound to the hotel booking. A rewind cannot undo:")
        for call in revision.abandoned:
            print(f"  {call.name} -> {call.output}")
        print(f"\nThe agent now sees:\n\n{memory.context(BUDGET).text}\n")
    bounded = fix_trip(memory, agency, ask, BUDGET)
    if verbose:
        print(f"The hotel is now: {memory.flow.get().get('hotel')}\n")

    agency.hotels = dict.fromkeys(agency.hotels, "Kyoto")
    everything = Memory(replica.flow(f"trip/{seed}/full-history"))
    everything.extend(history)
    return bounded, fix_trip(everything, agency, ask, budget=10**6)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", help="an OpenAI-compatible endpoint")
    parser.add_argument("--model")
    parser.add_argument("--trials", type=int, default=1)
    args = parser.parse_args()
    if bool(args.url) != bool(args.model) or args.trials < 1:
        parser.error("give both --url and --model, or neither, and at least one trial")
    ask = endpoint(args.url, args.model) if args.url else scripted
    with tempfile.TemporaryDirectory() as folder, Replica(folder) as replica:
        results = [trial(replica, seed, ask, verbose=seed == 0) for seed in range(args.trials)]
    print(f"Agent: {args.model or 'a script, so this says nothing about a model'}")
    for name, outcomes in zip(("bounded context", "full history"), zip(*results, strict=True), strict=True):
        successes, sent = map(sum, zip(*outcomes, strict=True))
        print(f"  {name}: {successes} of {args.trials} rebooked, {sent} prompt tokens")


if __name__ == "__main__":
    main()

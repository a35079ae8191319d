"""Small changes to valid input, aimed at the values that parsers get wrong."""

import copy

EDGES = [0, 1, 2, 3, 4, 15, 16, 17, 127, 128, 255, 256, 65535]
EDGES += [(1 << bits) + step for bits in (31, 32, 62, 63, 64) for step in (-4, -1, 0)]
ODD_VALUES = [None, True, -1, 0.5, float("nan"), 1e308, "", "NaN", "0x7fc0", "../x", [], {}, [[]]]
WORDS = ["bytes", "crc32c", "gzip", "zstd", "blosc", "transpose", "sharding_indexed", "v2", "big"]
WORDS += ["bool", "int8", "float16", "complex128", "string", "r24", "|S3", "<U2", ">M8[s]", "|O"]
WORDS += ["|V0", "i4,(2,)f4", "start", "group", "array", "F", "/", "."]


def mutated_bytes(random, original):
    data = bytearray(original)
    for _ in range(random.choice([1, 1, 1, 2, 5])):
        # Headers and tables lie at the ends.
        near = random.randrange(48)
        at = max(0, random.choice([near, len(data) - near, random.randrange(len(data) + 1)]))
        match random.randrange(7):
            case 0:
                del data[at:]
            case 1:
                data[at : at + random.randrange(9)] = random.randbytes(random.randrange(9))
            case 2 if at < len(data):
                data[at] ^= 1 << random.randrange(8)
            case 3:
                data[at : at + 1] = bytes([random.randrange(256)])
            case _:
                width = random.choice([2, 4, 4, 8])
                at -= at % random.choice([1, width])
                old = int.from_bytes(data[at : at + width], "little")
                new = nearby_number(random, old, len(data)) % (1 << 8 * width)
                data[at : at + width] = new.to_bytes(width, "little")
    return bytes(data)


def nearby_number(random, old, size):
    step = random.randint(-20, 20)
    return random.choice([random.choice(EDGES), old + step, size + step, old * 2, old // 2])


def mutated_json(random, original):
    document = copy.deepcopy(original)
    for _ in range(random.choice([1, 1, 2, 3])):
        places = list(_places(document))
        holder, key = random.choice(places)
        match random.randrange(6):
            case 0 if len(places) > 1:
                del holder[key]
            case 1:
                other, name = random.choice(places)
                holder[key] = copy.deepcopy(other[name])
            case 2 if isinstance(holder, list):
                holder.insert(key, copy.deepcopy(random.choice(holder)))
            case 3:
                holder[key] = copy.deepcopy(random.choice(ODD_VALUES))
            case _ if isinstance(holder[key], int):
                holder[key] = nearby_number(random, holder[key], 0)
            case _:
                holder[key] = random.choice(WORDS)
    return document


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)

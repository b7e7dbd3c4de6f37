"""Each instruction of PTX as a C statement. One that is missing here raises `KeyError`.

The approximate ones, such as `ex2.approx`, are computed exactly.
"""

import re

from tests.cuda.emulator.ptx import listed

_TYPE = re.compile(r"[usbf](8|16|32|64)|bf16|pred")
_FLOATS = ("f16", "bf16", "f32", "f64")
_WRITERS = {}


def _width(type_name):
    return 8 if type_name == "pred" else int(type_name.lstrip("usbf"))


class _Step:
    """An instruction, with ways to read and write its operands. `type` is the last it names."""

    def __init__(self, instruction, translator):
        _, self.opcode, self.modifiers, self.operands = instruction
        self.bits, self.new_label = translator.bits, translator.new_label
        self.types = [each for each in self.modifiers if _TYPE.fullmatch(each)]
        self.type = self.types[-1] if self.types else "b32"
        self.is_float, self.width = self.type in _FLOATS, _width(self.type)
        self.raw = f"b{self.width}" if self.is_float else self.type  # for moving bits
        self.widest = "s128" if self.type[0] == "s" else "u128"

    def chosen(self, options, default=None):
        """The modifier that is among these."""
        return next((each for each in self.modifiers if each in options), default)

    def value(self, bits, type_name):
        if type_name not in _FLOATS:
            return f"({type_name})({bits})"
        if type_name in ("f16", "bf16"):
            return f"from_{type_name}({bits})"
        number = f"((Register){{{bits}}}).{type_name}"
        return f"flushed({number})" if type_name == "f32" and "ftz" in self.modifiers else number

    def read(self, position, type_name=None):
        return self.value(self.bits(self.operands[position]), type_name or self.type)

    def sources(self):
        return [self.read(position) for position in range(1, len(self.operands))]

    def encoded(self, value, type_name):
        if type_name not in _FLOATS:
            return f"({type_name})({value})"
        if "sat" in self.modifiers:
            value = f"fmin(fmax({value}, 0), 1)"
        if type_name in ("f16", "bf16"):
            return f"to_{type_name}({value})"
        if type_name == "f64":
            return f"((Register){{.f64 = {value}}}).bits"
        value = f"flushed({value})" if "ftz" in self.modifiers else value
        return f"(u32)((Register){{.f32 = {value}}}).bits"

    def write(self, value, type_name=None, target=None):
        target = target or self.operands[0]
        if target == "_":
            return ""
        statement = f"{self.bits(target)} = {self.encoded(value, type_name or self.type)};"
        if rounding := self.chosen(("rz", "rm", "rp")):
            return f"round_towards('{rounding[1]}'); {statement} round_towards('n');"
        return statement

    def pointer(self, position):
        base = "shared + (u32)" if self.chosen(("shared", "shared::cta")) else ""
        return f"{self.raw} *at = (void *)({base}{self.bits(self.operands[position])});"

    def pause(self, state):
        label = self.new_label()
        return f"thread->resume = &&{label}; return {state}; {label}:;"


def in_c(instruction, translator):
    return _WRITERS[instruction.opcode](_Step(instruction, translator))


def _writes(*opcodes):
    def register(function):
        _WRITERS.update(dict.fromkeys(opcodes, function))
        return function

    return register


_FORMULAS = {
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "neg": "-{0}",
    "copysign": "copysign({1}, {0})",
    "sqrt": "sqrt({0})",
    "rsqrt": "1 / sqrt({0})",
    "rcp": "1 / {0}",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "tanh": "tanh({0})",
    "prmt": "permuted({0}, {1}, {2})",
    "popc": "__builtin_popcountl({0})",
}


@_writes(*_FORMULAS)
def _formula(step):
    return step.write(_FORMULAS[step.opcode].format(*step.sources()))


@_writes("add", "sub", "addc", "subc")
def _sum(step, terms=None):
    x, y = terms or step.sources()
    sign, takes_carry = "-" if step.opcode.startswith("sub") else "+", step.opcode.endswith("c")
    if not takes_carry and "cc" not in step.modifiers:
        return step.write(f"{x} {sign} {y}")
    unsigned, carry = f"(u{step.width})", "thread->carry" if takes_carry else "0"
    whole = f"s128 whole = (s128){unsigned}{x} {sign} {unsigned}{y} {sign} {carry};"
    if "cc" in step.modifiers:
        whole += f" thread->carry = whole >> {step.width} != 0;"
    return f"{whole} {step.write('whole')}"


@_writes("mul", "mad", "madc", "fma")
def _product(step):
    x, y, *term = step.sources()
    if step.is_float:
        fused = "fmaf" if step.type == "f32" else "fma"
        return step.write(f"{fused}({x}, {y}, {term[0]})" if term else f"{x} * {y}")
    product = f"({step.widest}){x} * {y}"
    if "wide" in step.modifiers:
        doubled = f"{step.type[0]}{2 * step.width}"
        return step.write(f"{product} + {step.read(3, doubled)}" if term else product, doubled)
    half = f"({product} >> {step.width})" if "hi" in step.modifiers else f"((u64){x} * {y})"
    return _sum(step, (half, *term)) if term else step.write(half)


@_writes("div", "rem")
def _division(step):
    x, y = step.sources()
    if step.is_float:
        return step.write(f"{x} / {y}")
    operator = "/" if step.opcode == "div" else "%"
    if step.type[0] == "s":  # the lowest integer over -1 would trap here
        by_minus_one = f"-{x}" if step.opcode == "div" else "0"
        return step.write(f"{y} == -1 ? {by_minus_one} : {y} ? {x} {operator} {y} : -1")
    return step.write(f"{y} ? {x} {operator} {y} : -1")


@_writes("abs")
def _magnitude(step):
    x = step.read(1)
    return step.write(f"fabs({x})" if step.is_float else f"{x} < 0 ? -{x} : {x}")


@_writes("min", "max")
def _extreme(step):
    x, y = step.sources()
    if not step.is_float:
        return step.write(f"{x} {'<' if step.opcode == 'min' else '>'} {y} ? {x} : {y}")
    if_nan = f"{x} != {x} || {y} != {y} ? {x} + {y} : " if "NaN" in step.modifiers else ""
    return step.write(f"{if_nan}f{step.opcode}({x}, {y})")


@_writes("not")
def _inverse(step):
    return step.write(f"{'!' if step.type == 'pred' else '~'}{step.read(1)}")


@_writes("shl", "shr")
def _shift(step):
    operator, places = "<<" if step.opcode == "shl" else ">>", step.read(2, "u32")
    return step.write(f"({step.widest}){step.read(1)} {operator} ({places} > 64 ? 64 : {places})")


@_writes("shf")
def _funnel_shift(step):
    low, high, places = step.sources()
    places = f"({places} & 31)" if "wrap" in step.modifiers else f"({places} > 32 ? 32 : {places})"
    both = f"((u64){high} << 32 | {low})"
    return step.write(
        f"{both} << {places} >> 32" if "l" in step.modifiers else f"{both} >> {places}"
    )


@_writes("clz")
def _leading_zeros(step):
    x = step.read(1)
    return step.write(f"{x} ? __builtin_clzl({x}) - {64 - step.width} : {step.width}")


@_writes("bfe")
def _extract_field(step):
    start, length = step.read(2, "u8"), step.read(3, "u8")
    at_the_top = f"({step.widest})((u128){step.read(1)} >> {start} << (128 - {length}))"
    return step.write(f"{length} ? {at_the_top} >> (128 - {length}) : 0")


@_writes("bfi")
def _insert_field(step):
    field, x, start, length = step.sources()
    mask = f"((((u128)1 << {length}) - 1) << {start})"
    return step.write(f"{x} & ~{mask} | (u128){field} << {start} & {mask}")


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


@_writes("setp", "set")
def _comparison(step):
    x, y, name = step.read(1), step.read(2), step.modifiers[0]
    unordered = f"({x} != {x} || {y} != {y})" if step.is_float else "0"
    if name in ("nan", "num"):
        holds = unordered if name == "nan" else f"!{unordered}"
    else:  # such as "lt", and "ltu", which holds for NaN too
        holds = f"({unordered} ? {int(len(name) == 3)} : {x} {_COMPARISONS[name[:2]]} {y})"
    if joined := step.chosen(("and", "or", "xor")):
        holds = _FORMULAS[joined].format(holds, step.bits(step.operands[3]))
    if step.opcode == "setp":
        return step.write(holds, "pred")
    return step.write(holds if step.types[0] in _FLOATS else f"-({holds})", step.types[0])


@_writes("testp")
def _classification(step):
    name = {"finite": "isfinite", "infinite": "isinf", "notanumber": "isnan"}[step.modifiers[0]]
    return step.write(f"__builtin_{name}({step.read(1)}) != 0", "pred")


@_writes("selp")
def _selection(step):
    x, y, condition = map(step.bits, step.operands[1:])
    return step.write(f"{condition} ? {x} : {y}", step.raw)


@_writes("cvt")
def _conversion(step):
    functions = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil", None: ""}
    target, value = step.types[0], f"{functions[step.chosen(functions)]}({step.read(1)})"
    if step.is_float and target not in _FLOATS:
        value = f"saturated({value}, {int(target[0] == 's')}, {_width(target)})"
    return step.write(value, target)


@_writes("mov")
def _move(step):
    targets, sources = map(listed, step.operands)
    if step.type == "pred":
        return step.write(f"{step.bits(sources[0])} != 0")
    size = step.width // len(sources)
    joined = " | ".join(
        f"(u64)(b{size}){step.bits(x)} << {size * i}" for i, x in enumerate(sources)
    )
    size = step.width // len(targets)
    parts = [step.write(f"whole >> {size * i}", f"b{size}", x) for i, x in enumerate(targets)]
    return f"u64 whole = {joined}; {' '.join(parts)}"


@_writes("cvta")
def _address_conversion(step):
    if "shared" not in step.modifiers:
        return step.write(step.read(1))
    return step.write(f"{step.read(1)} {'-' if 'to' in step.modifiers else '+'} (u64)shared")


def _checked_alignment(step, count):
    return f"if ((u64)at % {count * step.width // 8}) return TRAPPED;"


@_writes("ld", "ldu")
def _load(step):
    targets = listed(step.operands[0])
    loads = [step.write(f"at[{i}]", step.raw, x) for i, x in enumerate(targets)]
    check = "" if "param" in step.modifiers else _checked_alignment(step, len(targets))
    return " ".join([step.pointer(1), check, *loads])


@_writes("st")
def _store(step):
    sources = listed(step.operands[1])
    stores = [f"at[{i}] = {step.bits(x)};" for i, x in enumerate(sources) if x != "_"]
    return " ".join([step.pointer(0), _checked_alignment(step, len(sources)), *stores])


_ATOMICS = {"add": "{0} + {1}", "exch": "{1}", "cas": "{0} == {1} ? {2} : {0}"}
_ATOMICS |= {"min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}"}
_ATOMICS |= {name: _FORMULAS[name] for name in ("and", "or", "xor")}


@_writes("atom", "red")
def _atomic(step):
    if step.opcode == "red":
        step.operands = ["_", *step.operands]
    new = _ATOMICS[step.chosen(_ATOMICS)].format(step.value("old", step.type), *step.sources()[1:])
    change = f"{step.raw} old = *at; *at = {step.encoded(new, step.type)};"
    return f"{step.pointer(1)} {change} {step.write('old', step.raw)}"


@_writes("shfl")
def _shuffle(step):
    target, _, flag = step.operands[0].partition("|")
    mode = step.chosen(("up", "down", "bfly", "idx")).upper()
    value = f"shuffled(thread, {mode}, {step.read(2)}, {step.read(3)}, &is_in_range)"
    return (
        f"thread->offered = {step.read(1)}; {step.pause('AT_SHUFFLE')} u64 is_in_range; "
        f"{step.write(value, 'b32', target)} {step.write('is_in_range', 'pred', flag or '_')}"
    )


@_writes("bar", "barrier")
def _barrier(step):
    return step.pause("AT_SHUFFLE" if "warp" in step.modifiers else "AT_BARRIER")


@_writes("call")
def _call(step):
    name = next(each for each in step.operands if not each.startswith("("))
    if name == "__assertfail":
        return "return TRAPPED;"
    given = [x for each in step.operands if each != name for x in listed(each)]
    arguments = ", ".join(f"(void *){step.bits(x)}" for x in given)
    # Only a kernel can pause.
    return f"if ({step.bits(name)}(thread, (void *[]){{{arguments}}}) != FINISHED) return TRAPPED;"


_WRITERS |= {
    "bra": lambda step: f"goto {step.bits(step.operands[0])};",
    "ret": lambda step: "return FINISHED;",
    "exit": lambda step: "return FINISHED;",
    "trap": lambda step: "return TRAPPED;",
    "membar": lambda step: "",
    "fence": lambda step: "",
}

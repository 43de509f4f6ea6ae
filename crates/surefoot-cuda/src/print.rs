//! Prints recorded maths as CUDA C, so that no formula, rounding or hash is written twice.

use surefoot_kernels::codec::Codec;
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::minifloat::{magnitude, round};
use surefoot_kernels::noise::{column_factor, draw, row_factor, salted, scramble, signed_uniform};
use surefoot_kernels::trace::{Kind, Node, Symbol, Tape, Trace};

/// One statement for each value. `input` spells an input, and coefficients are `k[0]` and so on.
fn statements(trace: &Trace, precision: Dtype, input: impl Fn(usize) -> String) -> String {
    let statement = |(position, &(kind, node)): (usize, &(Kind, Node))| {
        let expression = match (node, kind) {
            (Node::Coefficient(index), _) => format!("k[{index}]"),
            (Node::Input(index), _) => input(index),
            (Node::Literal(value), Kind::Word) => format!("{:#x}u", value as u32),
            // As bits, since those are exact and cover infinity.
            (Node::Literal(value), _) if precision == Dtype::F64 => {
                format!("__longlong_as_double({:#x}ull)", value.to_bits())
            }
            (Node::Literal(value), _) => {
                format!("__uint_as_float({:#x}u)", (value as f32).to_bits())
            }
            (Node::Prefix(operator, a), _) => format!("{operator}v{a}"),
            (Node::Infix(a, operator, b), _) => format!("v{a} {operator} v{b}"),
            (Node::Sqrt(a), _) => format!("root(v{a})"),
            (Node::Abs(a), _) => format!("magnitude(v{a})"),
            (Node::MulAdd(a, b, c), _) => format!("fused(v{a}, v{b}, v{c})"),
            (Node::Select(mask, a, b), _) => format!("v{mask} ? v{a} : v{b}"),
            (Node::Reinterpret(a), Kind::Word) => format!("__float_as_uint(v{a})"),
            (Node::Reinterpret(a), _) => format!("__uint_as_float(v{a})"),
        };
        format!("    const {} v{position} = {expression};\n", type_name(kind, precision))
    };
    trace.values.iter().enumerate().map(statement).collect()
}

fn type_name(kind: Kind, precision: Dtype) -> &'static str {
    match kind {
        Kind::Real if precision == Dtype::F64 => "double",
        Kind::Real => "float",
        Kind::Word => "u32",
        Kind::Flag => "bool",
    }
}

/// `formula(k, x, e)`, which turns element `e` of each operand in `x` into its result. It returns
/// whether the gradient was finite.
pub(crate) fn formula(trace: &Trace, precision: Dtype) -> String {
    let body = statements(trace, precision, |operand| format!("x[{operand}][e]"));
    let results: String = trace
        .results
        .iter()
        .map(|(operand, value)| format!("    x[{operand}][e] = v{value};\n"))
        .collect();
    let is_finite = trace.is_finite.map_or("true".into(), |value| format!("v{value}"));
    let head = "INLINE bool formula(const Real* k, Real (*x)[WIDTH], int e)";
    format!("{head} {{\n{body}{results}    return {is_finite};\n}}\n")
}

/// A function of `f32` and `u32` arguments.
fn function(name: &str, record: impl FnOnce(&Tape) -> Trace) -> String {
    let trace = record(&Tape::default());
    let parameter = |&(kind, node)| match node {
        Node::Input(index) => Some(format!("{} x{index}", type_name(kind, Dtype::F32))),
        _ => None,
    };
    let parameters = trace.values.iter().filter_map(parameter).collect::<Vec<_>>().join(", ");
    let (body, result) =
        (statements(&trace, Dtype::F32, |index| format!("x{index}")), trace.results[0].1);
    let returned = type_name(trace.values[result].0, Dtype::F32);
    format!("static INLINE {returned} {name}({parameters}) {{\n{body}    return v{result};\n}}\n")
}

fn word(tape: &Tape, index: usize) -> Symbol<'_, u32> {
    tape.push(Node::Input(index))
}

fn float(tape: &Tape, index: usize) -> Symbol<'_, f32> {
    tape.push(Node::Input(index))
}

/// A codec, as a type of this name. It has the types of its planes, `decode`, and an `encode` for
/// each plane. One that has no second plane or no scale takes and gives a word for it all the same.
pub(crate) fn codec(name: &str, codec: Codec) -> String {
    let [first, second] = codec.planes().map(|plane| match plane.map(Dtype::size) {
        Some(1) => "unsigned char",
        Some(2) => "unsigned short",
        _ => "u32",
    });
    if let Codec::Cast(dtype) = codec {
        let element = if dtype.size() == 1 { first } else { type_name(Kind::Real, dtype) };
        return format!("typedef Cast<{element}> {name};\n");
    }
    let mut functions = function("decode", |tape| {
        tape.returning::<f32>(codec.decode([word(tape, 0), word(tape, 1)]))
    });
    for (plane, name) in ["encode_first", "encode_second"].into_iter().enumerate() {
        functions += &function(name, |tape| {
            tape.returning(codec.encode(float(tape, 0), word(tape, 1), word(tape, 2))[plane])
        });
    }
    if let Codec::Scaled(format) = codec {
        functions += &function("magnitude", |tape| {
            tape.returning(magnitude(round(float(tape, 0), word(tape, 1)) >> 16))
        });
        functions += &function("scale", |tape| tape.returning(format.scale(word(tape, 0))));
    }
    format!("struct {name} {{\ntypedef {first} First;\ntypedef {second} Second;\n{functions}}};\n")
}

/// Sizes by name.
pub(crate) fn constants<const N: usize>(values: [(&str, usize); N]) -> String {
    values.map(|(name, value)| format!("constexpr unsigned {name} = {value};\n")).concat()
}

/// The functions of `noise`, under their own names.
pub(crate) fn noise() -> String {
    [
        function("column_factor", |tape| tape.returning(column_factor(word(tape, 0)))),
        function("row_factor", |tape| tape.returning(row_factor(word(tape, 0)))),
        function("scramble", |tape| tape.returning(scramble(word(tape, 0)))),
        function("draw", |tape| tape.returning(draw(word(tape, 0), word(tape, 1)))),
        function("salted", |tape| tape.returning(salted(word(tape, 0), float(tape, 1)))),
        function("signed_uniform", |tape| tape.returning::<f32>(signed_uniform(word(tape, 0)))),
    ]
    .concat()
}

//! `math.star`.

use starlark::environment::GlobalsBuilder;
use starlark::starlark_module;
use starlark::values::float::UnpackFloat;

/// Each takes one number, and gives a float.
macro_rules! unary_functions {
    ($($name:ident = $method:ident),*) => {
        #[starlark_module]
        fn unary(builder: &mut GlobalsBuilder) {
            $(fn $name(#[starlark(require = pos)] x: UnpackFloat) -> anyhow::Result<f64> {
                Ok(x.0.$method())
            })*
        }
    };
}

unary_functions!(
    fabs = abs,
    round = round,
    exp = exp,
    sqrt = sqrt,
    degrees = to_degrees,
    radians = to_radians,
    sin = sin,
    cos = cos,
    tan = tan,
    asin = asin,
    acos = acos,
    atan = atan,
    sinh = sinh,
    cosh = cosh,
    tanh = tanh,
    asinh = asinh,
    acosh = acosh,
    atanh = atanh
);

fn whole(number: f64) -> anyhow::Result<i64> {
    anyhow::ensure!(number.abs() < 9e18, "{number} is too large for an int");
    Ok(number as i64)
}

#[starlark_module]
fn others(builder: &mut GlobalsBuilder) {
    fn ceil(x: UnpackFloat) -> anyhow::Result<i64> {
        whole(x.0.ceil())
    }

    fn floor(x: UnpackFloat) -> anyhow::Result<i64> {
        whole(x.0.floor())
    }

    fn log(x: UnpackFloat, base: Option<UnpackFloat>) -> anyhow::Result<f64> {
        Ok(x.0.ln() / base.map_or(1.0, |base| base.0.ln()))
    }

    fn pow(x: UnpackFloat, y: UnpackFloat) -> anyhow::Result<f64> {
        Ok(x.0.powf(y.0))
    }

    fn r#mod(x: UnpackFloat, y: UnpackFloat) -> anyhow::Result<f64> {
        Ok(x.0 % y.0)
    }

    fn remainder(x: UnpackFloat, y: UnpackFloat) -> anyhow::Result<f64> {
        Ok(x.0 - y.0 * (x.0 / y.0).round_ties_even())
    }

    fn copysign(x: UnpackFloat, y: UnpackFloat) -> anyhow::Result<f64> {
        Ok(x.0.copysign(y.0))
    }

    fn atan2(y: UnpackFloat, x: UnpackFloat) -> anyhow::Result<f64> {
        Ok(y.0.atan2(x.0))
    }

    fn hypot(x: UnpackFloat, y: UnpackFloat) -> anyhow::Result<f64> {
        Ok(x.0.hypot(y.0))
    }
}

pub(super) fn members(builder: &mut GlobalsBuilder) {
    builder.set("e", std::f64::consts::E);
    builder.set("pi", std::f64::consts::PI);
    unary(builder);
    others(builder);
}

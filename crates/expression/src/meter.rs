//! The cost of an evaluation. The `cel` crate has no limit of its own, so each operand is wrapped
//! in a call that charges for its size. That bounds loops, and values that double in them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use cel::common::ast::{CallExpr, EntryExpr, Expr};
use cel::common::types::CelOptional;
use cel::common::value::{CowVal, Val};
use cel::{Context, ExecutionError, FunctionContext, IdedExpr};

use crate::Error;

/// One unit is a value, or 8 bytes of a text.
const BUDGET: u64 = 500_000;
/// A net under the budget, for work that size does not predict, such as compiling a pattern.
const DEADLINE: Duration = Duration::from_secs(5);

/// No user can write these names.
const LINEAR: &str = "@linear";
const QUADRATIC: &str = "@quadratic";
/// What these make, or do, grows with the product of their operands.
const MULTIPLYING: [&str; 6] = ["replace", "join", "matches", "distinct", "extract", "extractAll"];
const NAMESPACES: [&str; 7] = ["optional", "base64", "strings", "lists", "math", "regex", "sets"];

pub(crate) fn instrument(node: &mut IdedExpr, depth: u16) -> Result<(), Error> {
    let depth = depth.checked_sub(1).ok_or(Error::TooLarge)?;
    crate::functions::expand_bind(node)?;
    let charge = |operand: &mut IdedExpr, rate: &str| {
        instrument(operand, depth)?;
        // A loop's own accumulator was paid for piece by piece, and so is a list that is written out.
        let is_paid = match &operand.expr {
            Expr::Ident(name) => name.starts_with('@') || name == "__result__",
            Expr::List(_) => rate == LINEAR,
            _ => false,
        };
        if !is_paid {
            let args = vec![std::mem::take(operand)];
            operand.expr = Expr::Call(CallExpr { func_name: rate.into(), target: None, args });
        }
        Ok(())
    };
    match &mut node.expr {
        Expr::Call(call) if call.func_name == "format" => {
            Err(Error::Invalid("format() is not supported; join the parts with +".into()))
        }
        // Its branches are paid for wherever the result goes.
        Expr::Call(call) if call.func_name == cel::common::ast::operators::CONDITIONAL => {
            call.args.iter_mut().try_for_each(|branch| instrument(branch, depth))
        }
        Expr::Call(call) => {
            let is_of_sets = call
                .target
                .as_ref()
                .is_some_and(|target| matches!(&target.expr, Expr::Ident(name) if name == "sets"));
            let rate = if is_of_sets || MULTIPLYING.contains(&&*call.func_name) {
                QUADRATIC
            } else {
                LINEAR
            };
            let is_value = |target: &&mut IdedExpr| !matches!(&target.expr, Expr::Ident(name) if NAMESPACES.contains(&&**name));
            let target = call.target.as_deref_mut().filter(is_value);
            target.into_iter().chain(&mut call.args).try_for_each(|operand| charge(operand, rate))
        }
        Expr::Comprehension(each) => {
            for part in [&mut each.accu_init, &mut each.loop_step, &mut each.result] {
                instrument(part, depth)?;
            }
            charge(&mut each.iter_range, LINEAR)?;
            charge(&mut each.loop_cond, LINEAR)
        }
        Expr::List(list) => list.elements.iter_mut().try_for_each(|item| charge(item, LINEAR)),
        Expr::Map(map) => map.entries.iter_mut().try_for_each(|entry| match &mut entry.expr {
            EntryExpr::MapEntry(entry) => {
                charge(&mut entry.key, LINEAR).and_then(|()| charge(&mut entry.value, LINEAR))
            }
            EntryExpr::StructField(_) => Err(Error::Invalid("a map has no fields".into())),
        }),
        Expr::Select(select) => instrument(&mut select.operand, depth),
        Expr::Struct(_) | Expr::Unspecified => {
            Err(Error::Invalid("messages are not supported; write a map".into()))
        }
        Expr::Ident(_) | Expr::Literal(_) => Ok(()),
    }
}

fn size(value: &dyn Val) -> u64 {
    if let Some(optional) = value.downcast_ref::<CelOptional>() {
        return 1 + optional.inner().map_or(0, size);
    }
    let Some(collection) = value.as_iterable() else {
        return 1 + value.as_sizer().map_or(0, |text| text.size().inner().unsigned_abs() / 8);
    };
    let map = value.as_indexer().filter(|_| value.get_type().name() == "map");
    let mut items = collection.iter();
    let mut total = 1;
    while let Some(item) = items.next() {
        let field = map.and_then(|map| map.get(item).ok());
        total += size(item) + field.map_or(0, |field| size(field.as_ref()));
    }
    total
}

#[derive(Clone)]
pub(crate) struct Meter {
    spent: Arc<AtomicU64>,
    started: Instant,
}

impl Meter {
    pub fn start() -> Self {
        Self { spent: Arc::default(), started: Instant::now() }
    }

    pub fn is_exhausted(&self) -> bool {
        self.spent.load(Ordering::Relaxed) > BUDGET || self.started.elapsed() > DEADLINE
    }

    pub fn attach(&self, context: &mut Context) -> Result<(), cel::DeclarationError> {
        for (name, power) in [(LINEAR, 1), (QUADRATIC, 2)] {
            let meter = self.clone();
            let function: Function = Box::new(move |call| meter.charge(call, power));
            context.add_function(name, function)?;
        }
        Ok(())
    }

    fn charge<'a, 'v>(
        &self,
        call: &mut FunctionContext<'a, 'v>,
        power: u32,
    ) -> Result<CowVal<'a, 'v>, ExecutionError> {
        let operand = call.args.pop().filter(|_| !self.is_exhausted()).inspect(|operand| {
            let cost = size(operand.as_ref()).saturating_pow(power).min(BUDGET + 1);
            self.spent.fetch_add(cost, Ordering::Relaxed);
        });
        operand.filter(|_| !self.is_exhausted()).ok_or(ExecutionError::MissingArgumentOrTarget)
    }
}

type Function = Box<
    dyn for<'a, 'v> Fn(&mut FunctionContext<'a, 'v>) -> Result<CowVal<'a, 'v>, ExecutionError>
        + Send
        + Sync,
>;

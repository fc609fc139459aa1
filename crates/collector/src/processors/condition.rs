//! Conditions in jq.

use farside_api::{Result, permanent};
use jaq_core::data::JustLut;
use jaq_core::load::{Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Filter, Vars};
use jaq_json::Val;

use crate::config::{ConfigKeys, unsupported};
use crate::event::Event;

const MAX_BYTES: usize = 2048;

/// With no filter it always holds, as that of a Pipeline's labels does.
pub(super) struct Condition(Option<Filter<JustLut<Val>>>);

impl Condition {
    pub fn read(keys: &mut ConfigKeys) -> Result<Option<Self>> {
        let text: String = keys.take("condition")?;
        let code = match text.trim() {
            "" => return Ok(None),
            "true" => return Ok(Some(Self(None))),
            code => code,
        };
        // A recursion with no end would overflow the stack, which ends the process.
        let loops =
            r#"(^|[^\w.$"])(def[\s#]|(repeat|range|while|until|recurse|combinations)\s*[(#])"#;
        if code.len() > MAX_BYTES || super::pattern(loops)?.is_match(code) {
            return Err(unsupported(
                "conditions that define functions, loop, or are longer than 2 KiB",
            ));
        }
        let arena = Arena::default();
        let loader = Loader::new(jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs()));
        let modules = loader.load(&arena, File { code, path: () });
        let modules = modules.map_err(|_| permanent!("condition: it is not valid jq"))?;
        let compiler = Compiler::default()
            .with_funs(jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs()));
        let filter = compiler.compile(modules).map_err(|errors| {
            let names: Vec<_> =
                errors.iter().flat_map(|(_, undefined)| undefined).map(|(name, _)| *name).collect();
            permanent!("condition: jq has no {}", names.join(", "))
        })?;
        Ok(Some(Self(Some(filter))))
    }

    /// `None` if it fails, or gives no boolean.
    pub fn evaluate(&self, event: &Event) -> Option<bool> {
        let Some(filter) = &self.0 else { return Some(true) };
        let input = jaq_json::read::parse_single(&serde_json::to_vec(event).ok()?).ok()?;
        match filter.id.run((Ctx::<JustLut<Val>>::new(&filter.lut, Vars::new([])), input)).next() {
            None => Some(false),
            Some(Ok(Val::Bool(flag))) => Some(flag),
            Some(_) => None,
        }
    }
}

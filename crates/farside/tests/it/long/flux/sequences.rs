//! Seeded random sequences of edits, on both sides. `FARSIDE_SEEDS` picks other seeds.

use farside_testkit::SeededRng;
use serde_json::{Value, json};

use super::kustomizations::APPLIED;
use super::pair::Pair;
use super::releases::{INSTALLED, UPGRADED, templates};
use crate::manifests::*;

const STEPS: usize = 10;

fn seeds() -> Vec<u64> {
    let given = std::env::var("FARSIDE_SEEDS").unwrap_or("1,2".into());
    given.split(',').map(|seed| seed.trim().parse().unwrap()).collect()
}

fn some_names(random: &mut SeededRng) -> Vec<&'static str> {
    ["a", "b", "c", "d"].into_iter().filter(|_| random.below(2) == 0).collect()
}

fn maybe(random: &mut SeededRng, value: Value) -> Value {
    if random.below(2) == 0 { value } else { Value::Null }
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn of_a_kustomization() {
    for seed in seeds() {
        let pair = Pair::new(format!("k-seed-{seed}").leak()).await;
        let random = &mut SeededRng(seed);
        pair.commit(&[("a.yaml", config_map("a", "first"))]).await;
        let name = pair.apply(kustomization(pair.name, json!({}))).await;
        pair.compare(&name, APPLIED).await;
        for step in 0..STEPS {
            let word = format!("w{step}");
            let spec = match random.below(8) {
                0 => json!({"prune": random.below(2) == 0}),
                1 => json!({"namePrefix": maybe(random, word.into())}),
                2 => json!({"commonMetadata": maybe(random, json!({"labels": {word: "x"}}))}),
                3 => json!({"postBuild": maybe(random, json!({"substitute": {"v": word}}))}),
                4 => json!({"wait": random.below(2) == 0}),
                5 => {
                    pair.put("kubectl", config_map("a", &word).parse().unwrap()).await;
                    json!({})
                }
                _ => {
                    let maps = some_names(random)
                        .into_iter()
                        .map(|name| config_map(name, &format!("{word} ${{v:=none}}")));
                    let text = Vec::from_iter(maps.chain([config_map("z", "1")])).join("\n---\n");
                    pair.commit(&[("all.yaml", text)]).await;
                    json!({})
                }
            };
            pair.edit(&name, spec, APPLIED).await;
        }
        pair.delete(&name).await;
    }
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn of_a_helm_release() {
    for seed in seeds() {
        let pair = Pair::new(format!("h-seed-{seed}").leak()).await;
        let random = &mut SeededRng(seed);
        pair.publish("1.0.0", &templates()).await;
        let upgrade = json!({"remediation": {"remediateLastFailure": true}});
        let name = pair.apply(release(pair.name, json!({"upgrade": upgrade}))).await;
        pair.compare(&name, INSTALLED).await;
        for step in 1..=STEPS {
            let word = format!("w{step}");
            let spec = match random.below(6) {
                0 => json!({"maxHistory": 3 + random.below(3)}),
                1 => json!({"commonMetadata": maybe(random, json!({"labels": {word: "x"}}))}),
                2 => json!({"values": {"maps": some_names(random)}}),
                3 => json!({"values": {"key": maybe(random, word.into())}}),
                4 => {
                    let failing = json!({"values": {"fails": true}});
                    pair.edit(&name, failing, "Ready=False/RollbackSucceeded").await;
                    json!({"values": {"fails": false}})
                }
                _ => {
                    pair.publish(&format!("1.{step}.0"), &templates()).await;
                    pair.compare(&name, UPGRADED).await;
                    continue;
                }
            };
            pair.edit(&name, merged(spec, json!({"values": {"step": step}})), UPGRADED).await;
        }
        pair.delete(&name).await;
    }
}

use proptest::prelude::*;

use super::*;

fn part(name: &str, more: Value) -> Value {
    let mut part = json!({"name": name, "chart": {"name": "c", "version": "1.0.0"}});
    farside_manifest::merge_values(&mut part, more);
    part
}

fn plan(
    product: Value,
    instance: Value,
    facts: Option<&Value>,
) -> Result<Vec<ComponentSpec>, String> {
    let settings = json!({"properties": {"mtu": {"type": "integer", "default": 1500}, "log": {"default": {}, "properties": {"on": {"default": true}}}}});
    let mut spec = json!({"name": "p", "version": "1.0.0", "components": [part("a", json!({}))], "settings": settings});
    farside_manifest::merge_values(&mut spec, product);
    let mut own =
        json!({"product": "p", "version": "1.0.0", "registry": {"url": "oci://r.test:5000/p/"}});
    farside_manifest::merge_values(&mut own, instance);
    let (recipe, own) = (
        Recipe::read(&Object::from_value(json!({"spec": spec})).unwrap())?,
        serde_json::from_value(own).unwrap(),
    );
    recipe.order("i", "n", &own)?.components(facts)
}

#[test]
fn settings_sizes_images_and_facts_become_values() {
    let set = json!({"net.mtu": "settings.mtu", r"net.a\.b": "double(size.n) * 2.0", "image": "images.main", "log": "settings.log.on", "cni": "facts.cni", "none": "null"});
    let parts = [part(
        "data-plane",
        json!({"images": {"main": "x/y:1"}, "values": {"net": {"fixed": 1}}, "set": set}),
    )];
    let product = json!({"components": parts, "sizes": {"Small": {"n": 1}, "Large": {"n": 4}}, "defaultSize": "Small"});
    let found =
        plan(product.clone(), json!({"size": "Large"}), Some(&json!({"cni": ["OVN"]}))).unwrap();
    let image =
        json!({"name": "r.test:5000/p/x/y:1", "repository": "r.test:5000/p/x/y", "tag": "1"});
    assert_eq!(
        json!(found[0].values),
        json!({"net": {"fixed": 1, "mtu": 1500, "a.b": 8}, "image": image, "log": true, "cni": ["OVN"]})
    );
    assert_eq!(found[0].title, "DataPlane");
    assert!(!plan(product, json!({}), None).unwrap()[0].values.contains_key("cni"));
}

#[test]
fn each_fault_is_placed() {
    let with = |more| json!({"components": [part("a", more)]});
    let check = |check| json!({"checks": [check]});
    let cycle = json!({"components": [part("a", json!({"dependsOn": ["b"]})), part("b", json!({"dependsOn": ["a"]}))]});
    let gateway = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "a.gateway.networking.k8s.io"}, "spec": {"versions": [{"name": "v1", "served": true}]}});
    let of_products = [
        (cycle, "spec.components[0].dependsOn: it forms the cycle a -> b -> a"),
        (
            with(json!({"dependsOn": ["z"]})),
            "spec.components[0].dependsOn: there is no component \"z\"",
        ),
        (with(json!({"set": {"a.b": "1 +"}})), "spec.components[0].set.a.b: it is not valid CEL"),
        (
            with(json!({"set": {"a": "settings.nope"}})),
            "spec.components[0].set.a: there is no field nope",
        ),
        (with(json!({"set": {"a[0]": "1"}})), "set a list as a whole"),
        (with(json!({"enabled": "1"})), "spec.components[0].enabled: it gives neither"),
        (with(json!({"title": "NodeLabeler"})), "spec.components[0].title"),
        (with(json!({"images": {"m": "no-tag"}})), "spec.components[0].images.m"),
        (with(json!({"chart": {"version": "1.x"}})), "spec.components[0].chart"),
        (with(json!({"dependson": []})), "dependson: a Product has no such field"),
        (json!({"version": "1"}), "spec.version"),
        (json!({"defaultSize": "Huge"}), "spec.defaultSize"),
        (json!({"settings": {"type": "thing"}}), "spec.settings"),
        (json!({"settings": {"$ref": "http://127.0.0.1:1/schema"}}), "spec.settings"),
        (
            json!({"crds": {"manifests": [{"kind": "Pod"}]}}),
            "spec.crds.manifests[0]: it must be a CRD",
        ),
        (json!({"crds": {"manifests": [gateway]}}), "put them in sharedCrds"),
        (
            json!({"sharedCrds": [{"name": "G", "accepts": "^1", "crds": {"manifests": [gateway]}}]}),
            "spec.sharedCrds[0].crds.manifests[0]: found no annotation",
        ),
        (check(json!({"probe": "Cpu"})), "spec.checks[0].minimum: this check needs it"),
        (check(json!({"probe": "Cpu", "minimum": "4 cores"})), "spec.checks[0].minimum"),
        (
            check(json!({"probe": "Vfio", "minimum": 1})),
            "spec.checks[0].minimum: this check has no use",
        ),
        (check(json!({"probe": "Cni", "names": "1"})), "spec.checks[0].names: it must give a name"),
        (check(json!({"name": "x", "expression": "true"})), "spec.checks[0].needs"),
        (json!({"checks": [{"probe": "Vfio"}, {"probe": "Vfio"}]}), "spec.checks[1].name"),
    ];
    let of_instances = [
        (
            json!({"settings": {"mtu": "right-horse"}}),
            "spec.settings.mtu: it is not of type \"integer\"",
        ),
        (
            json!({"settings": {"log": {"onn": true}}}),
            "spec.settings.log: Additional properties are not allowed ('onn'",
        ),
        (json!({"size": "Huge"}), "spec.size"),
        (json!({"discovery": {"skip": ["Cpu"]}}), "spec.discovery.skip"),
        (json!({"registry": {"url": "r.test"}}), "spec.registry.url"),
    ];
    let all = of_products.map(|(product, words)| (product, json!({}), words)).into_iter();
    for (product, instance, words) in
        all.chain(of_instances.map(|(instance, words)| (json!({}), instance, words)))
    {
        let said = plan(product, instance, None).unwrap_err();
        assert!(said.contains(words) && !said.contains("right-horse"), "{words}: {said}");
    }
}

proptest! {
    /// Part `n` may depend on any later one, and the bits of `masks[n]` say on which.
    #[test]
    fn each_part_waits_for_all_that_it_needs_even_through_one_that_is_off(masks in prop::collection::vec((any::<u8>(), any::<bool>()), 1..8)) {
        let needs = |at: usize| (at + 1..masks.len()).filter(|other| masks[at].0 >> other & 1 == 1).collect::<Vec<_>>();
        let name = |at: usize| format!("p{at}");
        let parts = (0..masks.len()).map(|at| part(&name(at), json!({"dependsOn": needs(at).into_iter().map(name).collect::<Vec<_>>(), "enabled": masks[at].1.to_string()})));
        let found = plan(json!({"components": parts.collect::<Vec<_>>()}), json!({}), None).unwrap();
        prop_assert_eq!(found.len(), masks.iter().filter(|(_, is_on)| *is_on).count());
        for (place, own) in found.iter().enumerate() {
            let (mut open, mut expected) = (needs(own.name[1..].parse().unwrap()), BTreeSet::new());
            while let Some(next) = open.pop() {
                if masks[next].1 { expected.insert(name(next)); } else { open.extend(needs(next)) }
            }
            prop_assert!(expected.iter().all(|name| found[..place].iter().any(|earlier| earlier.name == *name)));
            prop_assert_eq!(&own.depends_on, &expected.into_iter().collect::<Vec<_>>());
        }
    }
}

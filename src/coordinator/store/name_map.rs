//! A sorted map by name, whose lookups mostly take one step.

use std::{collections::BTreeMap, ops::Bound};

use slab::Slab;

use super::{Name, hints::Hints};

#[derive(Default)]
pub(crate) struct NameMap<V> {
    entries: Slab<(Name, V)>,
    order: BTreeMap<Name, u32>,
    hints: Hints,
}

impl<V: Default> NameMap<V> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains_key(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<&V> {
        self.find(name).map(|number| &self.entries[number as usize].1)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut V> {
        self.find(name).map(|number| self.touch(name, number))
    }

    pub fn get_or_default(&mut self, name: &Name) -> &mut V {
        let number = self.find(name).unwrap_or_else(|| {
            let number = self.entries.insert((name.clone(), V::default())) as u32;
            self.order.insert(name.clone(), number);
            number
        });
        self.touch(name, number)
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(number) = self.order.remove(name) {
            self.entries.remove(number as usize);
        }
    }

    /// In order of name.
    pub fn iter_from(&self, from: Bound<&str>) -> impl Iterator<Item = (&Name, &V)> + use<'_, V> {
        let onward = self.order.range::<str, _>((from, Bound::Unbounded));
        onward.map(|(name, number)| (name, &self.entries[*number as usize].1))
    }

    fn find(&self, name: &str) -> Option<u32> {
        let is_it =
            |number: &u32| self.entries.get(*number as usize).is_some_and(|it| it.0 == name);
        self.hints.get(name).filter(is_it).or_else(|| self.order.get(name).copied())
    }

    fn touch(&mut self, name: &str, number: u32) -> &mut V {
        self.hints.set(name, Some(number), self.entries.len());
        &mut self.entries[number as usize].1
    }
}

#[test]
fn it_behaves_as_a_sorted_map() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut map, mut model) = (NameMap::<u32>::default(), BTreeMap::new());
    for step in 0..5_000 {
        let name = Name::from(rng.u8(..).to_string());
        assert_eq!(map.get(&name), model.get(&name));
        if rng.bool() {
            *map.get_or_default(&name) = step;
            model.insert(name, step);
        } else {
            map.remove(&name);
            model.remove(&name);
        }
    }
    assert!(map.iter_from(Bound::Unbounded).eq(&model));
}

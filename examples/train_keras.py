"""Trains a tiny Keras model on the demo's labels and tracks, and checks that it has learnt.

genobeam demo
python examples/train_keras.py [genobeam-demo] [--export DIR]
"""

import argparse
import sys

import keras
import numpy as np
import tensorflow as tf

import genobeam

EPOCHS = 6


def make_model(dataset):
    """Finds motifs; the label is whether one occurs, and the tracks are where."""
    sequence = keras.Input((dataset.length, 4), name="sequence")
    motifs = keras.layers.Conv1D(32, 11, padding="same")(sequence - 0.25)
    bins = keras.layers.MaxPooling1D(dataset.bin)(motifs)
    bins = keras.layers.ReLU()(keras.layers.BatchNormalization(momentum=0.9)(bins))
    classes = len(next(iter(dataset.classes.values())))
    found = keras.layers.GlobalMaxPooling1D()(bins)
    label = keras.layers.Dense(classes, activation="softmax")(found)
    target = keras.layers.Conv1D(len(dataset.tracks), 5, padding="same", activation="softplus")(
        bins
    )
    return keras.Model(sequence, {"label": label, "target": target})


def pair(batch):
    return batch["sequence"], {"label": batch["label"], "target": batch["target"]}


def export(model, folder):
    """A SavedModel that `genobeam predict` can run."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint(
        "serve",
        lambda sequence: model(sequence, training=False),
        [tf.TensorSpec(model.input_shape, tf.float32, "sequence")],
    )
    archive.write_out(folder, verbose=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", nargs="?", default="genobeam-demo")
    parser.add_argument("--export", metavar="DIR", help="save the model there")
    arguments = parser.parse_args()
    keras.utils.set_random_seed(0)

    dataset = genobeam.open_dataset(arguments.dataset)
    train = dataset.tensorflow("train", batch_size=32, shuffle=True, reverse_complement=True)
    model = make_model(dataset)
    model.compile(
        keras.optimizers.Adam(0.01),
        loss={"label": "sparse_categorical_crossentropy", "target": "poisson"},
        loss_weights={"label": 0.1, "target": 1.0},
    )
    model.fit(train.map(pair), epochs=EPOCHS, shuffle=False, verbose=2)
    if arguments.export:
        export(model, arguments.export)

    (test,) = dataset.numpy("test", batch_size=dataset.count("test"))
    predicted = model.predict(test["sequence"], verbose=0)
    accuracy = np.mean(predicted["label"].argmax(axis=1) == test["label"])
    chance = np.bincount(test["label"]).max() / len(test["label"])
    correlations = [
        np.corrcoef(predicted["target"][..., track].ravel(), test["target"][..., track].ravel())[
            0, 1
        ]
        for track in range(len(dataset.tracks))
    ]
    print(f"Held-out accuracy: {accuracy:.2f} (chance: {chance:.2f})")
    print(f"Held-out track correlation: {np.mean(correlations):.2f} (chance: 0)")
    if not (accuracy > chance + 0.2 and np.mean(correlations) > 0.5):
        sys.exit("That is not clearly better than chance.")


if __name__ == "__main__":
    main()

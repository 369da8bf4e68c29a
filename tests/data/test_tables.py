"""Tables of labels, as people save them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from harness import notices
from harness.data.interface import DataRequest
from harness.data.module import ImageData
from harness.data.sources.table import Columns, table_files
from harness.errors import InputError
from tests.helpers import write_images

CLEAN = "image,label\n007.png,crème\n008.png,dog\n009.png,crème\n"


@pytest.fixture(autouse=True)
def images(isolated):
    Path("set/images").mkdir(parents=True)
    for name in ("007", "008", "009"):
        Path(f"set/images/{name}.png").touch()


def read(content, task=None, needs=None, **columns):
    (path := Path("set/labels.csv").resolve()).write_bytes(content if isinstance(content, bytes) else content.encode())
    return table_files(path, Columns(**columns), task, needs or DataRequest(), False)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", " , ")),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My labels,,\n,,\n" + CLEAN.replace("\n", ",\n") + ",,\n\n",
        ",Image,Label\n7,007,crème\n8,008,dog\n9,009,crème",
        '"label","file","note"\n"crème",7,"a, b"\n"dog",8.0,"two\nlines"\n"cre\u0300me",9,""\n',
        "path,class\nimages\\007.PNG,crème\n./images/008.png,dog\nimages/009,crème\nimages/007.png,crème\n",
    ],
)
def test_a_table_as_it_is_really_saved_equals_a_clean_one(content):
    with notices.collected() as messages:
        files = read(content)
    assert (files.classes, files.labels.tolist()) == (["crème", "dog"], [0, 1, 0])
    assert [Path(path).name for path in files.paths] == ["007.png", "008.png", "009.png"]
    assert "images from" in messages[-1] and "labels from" in messages[-1]


@pytest.mark.parametrize(
    ("cells", "task", "classes", "labels"),
    [
        (["10", "9.0", "10"], "single_label", ["9", "10"], [1, 0, 1]),
        (["TRUE", "false", "True"], None, ["False", "True"], [1, 0, 1]),
        (["b a", "", "b"], "multi_label", ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        (["a b|c", "c", "a b"], "multi_label", ["a b", "c"], [[1, 1], [0, 1], [1, 0]]),
        (["['a', 'b']", "[]", "['b']"], "multi_label", ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        (["1,5", "-2", "3e2"], "regression", ["y"], [[1.5], [-2], [300]]),
    ],
)
def test_one_column_of_each_task(cells, task, classes, labels):
    files = read("id;y\n" + "".join(f"00{7 + at};{cell}\n" for at, cell in enumerate(cells)), task)
    assert (files.classes, files.labels.tolist()) == (classes, labels)


def test_several_columns_are_labels_or_numbers_in_the_models_order():
    content = "id,a,b\n007,1,no\n008,0.0,TRUE\n009,1,1\n"
    files = read(content, label_column=["a", "b"])
    assert (files.task, files.labels.tolist()) == ("multi_label", [[1, 0], [0, 1], [1, 1]])
    files = read("id,b,a\n007,2.5,1\n", "regression", DataRequest(classes=["a", "b"]), label_column="b,a")
    assert files.labels.tolist() == [[1, 2.5]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN.replace("008", "018"), {}, r"Row 3 of .* names '018\.png', which is not in .*images"),
        (CLEAN.replace("dog", "dog\n\n009.png,NA"), {}, "Row 5 of .* has no label"),
        (CLEAN + "008,crème", {}, "Row 5 of .* another label or split than row 3"),
        (CLEAN + "x,y,z", {}, "Row 5 of .* more cells"),
        (CLEAN.replace("9.png,c", "9.png,C"), {}, "both 'Crème' and 'crème'"),
        *((CLEAN + f"x,{typed}", {}, "Spell them alike") for typed in ("dog.", "\uff44og", "dog\u200b")),
        (CLEAN.partition("\n")[2], {}, "Add a first row of column names"),
        (CLEAN, {"label_column": "lable"}, "Did you mean 'label'"),
        (CLEAN, {"image_folder": "set/gone"}, "no folder set/gone"),
        ("id,age,sex\n007,30,f\n008,40,m", {}, r"Set --data.label_column.*age \('30'\), sex \('f'\)"),
        ("id,y\n007,3\n008,4", {}, "single_label if they are classes, or regression"),
        ("id,y\n007,a\n008,b\n009,a b", {}, "may list several labels"),
        ('id,y\n007,"1,234"\n008,4', {"task": "regression"}, "Row 2 of .* thousands or decimals"),
        ("id;y\n007;1.234\n008;4,5", {"task": "regression"}, "Row 2 of .* plain number"),
        ("id,y\n007,5\n008,", {"task": "regression"}, "Row 3 of .* no value under y"),
        ("id,y,split\n007,a,train\n008,b,later", {}, "Row 3 of .* where train, val or test belongs"),
        ("a,b,label\n007,008,x\n008,009,y", {}, "a, b of .* all name images"),
        ("image,label\n", {}, "a row for each image"),
    ],
)
def test_what_is_wrong_or_in_doubt_is_named(content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_the_folder_of_images_is_found_or_asked_for():
    shutil.copytree("set/images", "set/masks")
    with pytest.raises(InputError, match=r"images, masks all hold.*--data\.image_folder"):
        read(CLEAN)
    assert "masks" in read(CLEAN, image_folder="masks").paths[0]
    Path("set/masks").rename("deep")
    assert "set/images" in read(CLEAN, image_folder="set").paths[0]
    Path("set/images/007.jpg").touch()
    with pytest.raises(InputError, match=r"Row 2 .* both .*007\.jpg and .*007\.png"):
        read(CLEAN.replace(".png", ""))


def test_rows_to_predict_need_no_labels_and_keep_their_names():
    needs = DataRequest(classes=["cat", "dog"], sole_split="predict")
    files = read("id,label\n9,dog\n8,emu\n9,\n", needs=needs, label_column="label")
    assert (files.names, files.labels.tolist()) == (["9", "8", "9"], [1, -1, -1])
    assert read("id\n007\n", needs=needs).labels.tolist() == [-1]


def patients(splits):
    write_images("set", ["pictures"], count=60)
    lines = [f"{at},{at // 3:03},{'ill' if at < 12 else 'well'},{splits(at)}\n" for at in range(60)]
    Path("set/labels.csv").write_text("image,Patient ID,label,part\n" + "".join(lines))
    data = ImageData("set/labels.csv", num_workers=0, val_fraction=0.25)
    return data, {name: {int(each) // 3 for each in split.names} for name, split in data.dataset.splits.items()}


def test_a_patient_is_in_one_split_without_being_named():
    data, groups = patients(lambda at: "")
    assert (len(groups["train"]), len(groups["val"]), len(groups["train"] | groups["val"])) == (15, 5, 20)
    assert np.bincount(data.dataset.splits["val"].labels).tolist() == [3, 12]
    assert np.unique(data.dataset.splits["val"].units, return_counts=True)[1].tolist() == [3] * 5


@pytest.mark.parametrize(
    ("header", "group"), [("lesion_id,Patient No", "Patient No"), ("note,subject_id", "subject_id"), ("note,group", "")]
)
def test_the_widest_obvious_group_is_taken(header, group):
    Path("set/images/010.png").touch()
    files = read(f"image,label,{header}\n007,a,1,1\n008,b,2,1\n009,a,3,2\n010,b,3,2\n")
    assert files.columns["group_column"] == group


def test_a_split_column_is_followed_and_a_patient_who_straddles_it_does_not_train():
    data, groups = patients(lambda at: "Test" if at > 54 else "valid" if at % 30 < 3 else "train")
    assert (groups["val"], groups["test"], len(groups["train"])) == ({0, 10}, {18, 19}, 16)
    assert data.left_out() == [("54", "group", "test", "55")]


def test_a_few_numbered_subjects_are_groups_and_columns_that_cross_are_asked_about():
    content = "image,label,subject,lesion\n007,a,s1,mole\n008,b,s1,{}\n009,a,s2,scar\n"
    assert read(content.format("mole")).groups == ["s1", "s1", "s2"]
    with pytest.raises(InputError, match="Neither subject nor lesion"):
        read(content.format("scar"))

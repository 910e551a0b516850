"""Has ABC prove that an exported circuit computes a table."""

import subprocess


def write_pla(path, inputs, outputs):
    cubes = (
        " ".join("".join(map(str, bits.astype(int))) for bits in row)
        for row in zip(inputs, outputs, strict=True)
    )
    path.write_text(f".i {inputs.shape[1]}\n.o {outputs.shape[1]}\n" + "\n".join(cubes) + "\n.e\n")
    return path


def abc_proves(abc, model, table, folder):
    """`table` is a .truth or .pla file, which ABC reads for itself."""
    model.export(folder / "m.aig")
    read = "read_truth -xf" if table.suffix == ".truth" else "read_pla"
    command = [abc, "-q", f"{read} {table}; cec -n m.aig"]
    said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    assert "Networks are" in said, said  # ABC exits with 0 when it cannot read a file
    return "Networks are equivalent" in said

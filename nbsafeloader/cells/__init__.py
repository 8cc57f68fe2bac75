"""The source of cells, the %%spawnable module, and export."""
